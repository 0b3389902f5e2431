"""The command, with small shards and an engine that holds at its eighth and ninth calls."""

import sys
from pathlib import Path

from ray_eval import shards
from ray_eval.cli.main import app
from ray_eval.cluster import scheduler
from tests.support.faults import Script

if __name__ == "__main__":
    shards.MAX_SHARD_TOKENS = 400
    scheduler.load_engine = Script(Path(sys.argv.pop(1)), {7: "hold", 8: "hold"})
    app()
