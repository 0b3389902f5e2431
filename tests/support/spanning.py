"""A gate on the real vLLM, with a rank on each of two nodes: `python -m ... FOLDER`."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import ray_eval
from ray_eval.engines.catalog import import_engine
from ray_eval.steps import engine_choice, workloads
from tests.support import nodes


def load_on_cpus(spec):
    make = import_engine(spec := replace(spec, device="cpu"))
    from vllm.v1.executor import ray_executor_v2

    from tests.support.cpu_rank import Rank

    ray_executor_v2.RayWorkerProc = Rank
    return make(spec)


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    engine_choice._obstacles = lambda evaluations, *_: [{}] * len(evaluations)
    workloads.load_engine = load_on_cpus
    with nodes.cluster(folder) as cluster:
        for _ in range(2):
            cluster.add(gpus=1)
        ray_eval.gate(job | {"address": cluster.address}, verbose=True)


if __name__ == "__main__":
    from tests.support import spanning

    spanning.main(Path(sys.argv[1]))
