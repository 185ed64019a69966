"""How many forced tool calls finish, fit their schemas and equal those of plain decoding.

    python -m benchmarks.forced_calls [COUNT] [FORMAT...]

SmolLM2-135M-Instruct makes them, with the EAGLE-3 head from `tests/checkpoints`. It knows no tools,
so it gets each format's tokens in the place of unused ones, and only the grammar keeps it right.
The COUNT requests are dealt out among all three formats, of which FORMAT picks some to run.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from huggingface_hub import hf_hub_download

import dist_specdec
from dist_specdec.server.model import ServedModel
from tests.builders import plan
from tests.server.forced_calls import count_forced_calls
from tests.server.tool_models import SYNTAXES, tool_folder
from tests.support import SMOL, SMOL_HEAD

CHAIN = 3
LEAST_FINISHED = 0.9  # within 200 tokens
SPARE_IDS = range(8, 11)  # its tokens for GitHub issues
TURN = ("<|im_start|>", "<|im_end|>")


def main(count: str = "200", *syntaxes: str) -> None:
    hf_hub_download(SMOL, "tokenizer_config.json")
    base = Path(hf_hub_download(SMOL, "tokenizer.json")).parent
    total: Counter[str] = Counter()
    for syntax in syntaxes or SYNTAXES:
        seeds = range(SYNTAXES.index(syntax), int(count), len(SYNTAXES))
        with tempfile.TemporaryDirectory() as scratch:
            folder = tool_folder(Path(scratch) / syntax, syntax, base, SPARE_IDS, TURN)
            options = {"tokenizer_path": folder, "max_seq_len": 512}
            model = ServedModel(plan(SMOL, **options), None)
            with dist_specdec.start(
                SMOL, draft=SMOL_HEAD, chain=CHAIN, runtime="local", **options
            ) as engine:
                counts = count_forced_calls(engine, model, seeds, CHAIN)
        print(f"{syntax}: {dict(counts)}", flush=True)
        total.update(counts)
    print(f"all: {dict(total)}")
    enough_finish = total["finished"] >= LEAST_FINISHED * total["requests"]
    are_right = total["valid"] == total["finished"] and total["equal"] == total["requests"]
    sys.exit(not (enough_finish and are_right))


if __name__ == "__main__":
    main(*sys.argv[1:])
