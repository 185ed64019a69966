"""The `torchrun` program, as launch/torchrun and slurm/torchrun.sbatch run it.

It leaves the program's arguments as they are, and exits with the code of the rank that failed.
Plain torchrun turns every failure into exit code 1 and a traceback of its own.
"""

import logging
import os
import signal
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

_SIGNAL_EXIT = 128  # a shell reports death by a signal as this plus the signal's number


def main() -> None:
    """Run torchrun with this process's arguments."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun would, less its warning
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").disabled = True
    arguments = run.parse_args(sys.argv[1:])
    # torchrun expands `$$` and `${local_rank}`, in prompts too.
    arguments.training_script_args = [
        word.replace("$", "$$") for word in arguments.training_script_args
    ]
    try:
        run.run(arguments)
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
        rank = _rank_at_fault(codes)
        if codes[rank] < 0:
            print(f"error: rank {rank} was killed by signal {-codes[rank]}", file=sys.stderr)
        sys.exit(codes[rank] if codes[rank] > 0 else 1)
    except SignalException as error:
        # srun stops the other nodes when one fails, then reports the highest code of them all.
        sys.exit(1 if error.sigval == signal.SIGTERM else _SIGNAL_EXIT + error.sigval)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _rank_at_fault(codes: dict[int, int]) -> int:
    """The likeliest cause among failed ranks, by exit code: a killed one first, then the lowest.

    A rank that torchrun stopped ends by SIGTERM, and is never the cause.
    """
    stopped = (-signal.SIGTERM, _SIGNAL_EXIT + signal.SIGTERM)
    return min(codes, key=lambda rank: (codes[rank] in stopped, codes[rank] > 0, rank))


if __name__ == "__main__":
    main()
