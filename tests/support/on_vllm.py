"""What the tests have done in vLLM's process."""

import gc
from unittest.mock import patch

import torch

from ray_eval.engines.base import EngineSpec
from ray_eval.engines.catalog import load_engine
from ray_eval.steps import workloads
from tests.support import runs, tiny
from tests.support.architectures import losses_of

DEVICE = "gpu" if torch.cuda.is_available() else "cpu"


def spec_of(folder, longest=tiny.LIMIT + 1, vocabulary=258, **options):
    options |= {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.2}
    return EngineSpec("vllm", str(folder), "float32", DEVICE, longest, vocabulary, options=options)


def score_each(specs, windows):
    """On one engine, which is swapped from each to the next if it can be."""
    gc.collect()
    engine = load_engine(specs[0])
    found = [(losses_of(engine, windows), engine.method)]
    for spec in specs[1:] if engine.can_swap else ():
        engine.swap(spec)
        found.append((losses_of(engine, windows), engine.method))
    return found


def model_of(folder, engine="vllm", dtype="float32", **options):
    options = spec_of(folder, **options).options if engine == "vllm" else {}
    return {"source": folder, "engine": engine, "dtype": dtype, "engine_options": options}


def gate_rows(folder, texts, reference, candidates):
    """With the local executor, which starts one vLLM after another in this process."""
    job = runs.job_in(folder, texts, context=tiny.LIMIT) | {"device": DEVICE}
    return [runs.compared(job, reference, candidate)["row"] for candidate in candidates]


def sharing_one_engine(spec):
    """Inside it, jobs swap their models into one vLLM, since ranks take long to start."""
    engine = load_engine(spec)

    def swapped(wanted):
        if wanted.engine != "vllm":
            return load_engine(wanted)
        assert wanted.options == spec.options
        engine.swap(wanted)
        return engine

    engine.close = lambda: None
    return engine, patch.object(workloads, "load_engine", swapped)
