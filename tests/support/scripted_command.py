"""The command, with small shards and an engine that holds at its eighth and ninth calls."""

import sys
from pathlib import Path

from ray_eval.__main__ import main
from ray_eval.corpus import shards
from ray_eval.steps import workloads
from tests.support.faults import Script

if __name__ == "__main__":
    shards.MAX_SHARD_TOKENS = 400
    workloads.load_engine = Script(Path(sys.argv.pop(1)), {7: "hold", 8: "hold"})
    main()
