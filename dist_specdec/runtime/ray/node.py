"""`ray start` for a batch job: a node that needs no fixed port and contacts no outside host.

slurm/ray-cluster.sbatch runs this module with `ray start`'s arguments.
"""

import sys

from dist_specdec.errors import ConfigError
from dist_specdec.runtime.ray.private import run_node

if __name__ == "__main__":
    try:
        run_node(sys.argv[1:])
    except ConfigError as error:
        sys.exit(f"error: {error}")
