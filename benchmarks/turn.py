"""One side's turn in a benchmark, in a process of its own. Its work and its figures are JSON."""

import json
import os
import sys
import time
from pathlib import Path

FLAGS = "model corpus protocol context stride max_windows max_documents engine device executor out"


def ours(work):
    """The command itself. Its scoring lasts from the loading of the model to the last table."""
    from ray_eval.__main__ import main
    from ray_eval.core.progress import Progress

    loaded, ended = [], []
    Progress.start_clock = lambda _: loaded.append(time.time())
    Progress.summarize = lambda _: ended.append(time.time())
    flags = [f"--{key.replace('_', '-')}={work[key]}" for key in FLAGS.split() if key in work]
    sys.argv[1:] = "run", "--dtype=float32", "--workers=1", *flags
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            raise
    return {"seconds": ended[0] - loaded[0]}


def loaded_peer(work):
    if work["peer"] == "PlainVllm":
        os.environ.update(work["environment"])
    from benchmarks import peers

    return getattr(peers, work["peer"])(work)


def tune(work):
    """Each setting is tried twice, the second time in reverse, so that none pays for warming up."""
    loaded = loaded_peer(work)
    order = [*loaded.settings, *reversed(loaded.settings)]
    return {"setting": min(order, key=lambda setting: loaded.score(setting, trial=True)[1])}


def peer(work):
    ppl, seconds = loaded_peer(work).score(work["setting"])
    return {"seconds": seconds, "ppl": ppl}


if __name__ == "__main__":
    side, given, report = sys.argv[1:]
    measured = {"ours": ours, "tune": tune, "peer": peer}[side](json.loads(given))
    Path(report).write_text(json.dumps(measured))
