"""One contestant's turn, in a process of its own. Its work and its figures are JSON."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch


def ours(work):
    """The clock runs from the first worker's being loaded until the tables are written."""
    import ray_eval
    from ray_eval.progress import Progress

    def picked(*keys):
        return {key: work[key] for key in keys if key in work}

    loaded, ended = [], []
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(Progress, "start_clock", lambda _: loaded.append(time.time())),
        patch.object(Progress, "summarize", lambda _: ended.append(time.time())),
    ):
        job = {
            "models": work["model"],
            "corpora": {"source": work["corpus"], **picked("max_documents")},
            "protocols": {"name": work["protocol"], **picked("context", "stride", "max_windows")},
            **picked("engine", "device"),
        }
        job |= {"dtype": "float32", "workers": 1, "out": out}
        (row,) = ray_eval.run(job).iter_rows(named=True)
    return {
        "seconds": ended[0] - loaded[0],
        "start_up": loaded[0] - work["launched"],
        **{key: row[key] for key in ("ppl", "tokens", "windows", "hardware", "versions")},
    }


def best_setting(loaded):
    """Each is tried twice, the second time in reverse, so that none pays for warming up."""
    order = [*loaded.settings, *reversed(loaded.settings)]
    return min(order, key=lambda setting: loaded.score(setting, trial=True)[1])


def peer(work):
    if work["peer"] == "PlainVllm":
        from ray_eval.engines.base import EngineSpec
        from ray_eval.engines.vllm_settings import set_environment

        set_environment(EngineSpec("vllm", work["model"], "float32", work["device"], 0))
    import torch

    from benchmarks import peers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    loaded = getattr(peers, work["peer"])(work)
    start_up = time.time() - work["launched"]
    setting = work.get("setting") or best_setting(loaded)
    ppl, seconds = loaded.score(setting)
    start_up = getattr(loaded, "start_up", start_up)
    return {"seconds": seconds, "start_up": start_up, "ppl": ppl, "setting": setting}


if __name__ == "__main__":
    side, given, report = sys.argv[1:]
    Path(report).write_text(json.dumps({"ours": ours, "peer": peer}[side](json.loads(given))))
