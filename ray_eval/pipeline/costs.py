"""Estimates the time and the memory that scoring will take."""

import functools

import polars as pl

from ray_eval.core import machine
from ray_eval.engines.hardware import count_gpus, describe_hardware
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.kv_cache import cache_size
from ray_eval.models.sources import size_on_disk
from ray_eval.spec import engine_options
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.store.columns import Row
from ray_eval.store.index import indexed_results

_TIMED_BY = ["hardware", "engine", "dtype", "flops_per_token"]


class Costs:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._where = functools.cache(self._hardware_and_workers)
        timed = indexed_results(context.store).filter(pl.col("worker_seconds") > 0)
        groups = (
            timed.drop_nulls(["tokens_fed", *_TIMED_BY]).unique("evaluation_id").group_by(_TIMED_BY)
        )
        self._timings = groups.agg(pl.sum("worker_seconds", "tokens_fed")).sort(_TIMED_BY)

    def of(self, evaluation: Evaluation, tokens_fed: int) -> Row:
        if evaluation.is_served:  # Nothing is known of its model or its machine.
            unknown = "workers", "flops", "memory_bytes", "worker_hours", "seconds"
            return dict.fromkeys(unknown) | {"hardware": "a server"}
        flops = float(tokens_fed * evaluation.flops_per_token)
        hardware = workers = None
        worker_seconds: float | None = 0.0
        if tokens_fed:
            hardware, workers = self._where(engine_options.width(evaluation.options))
            worker_seconds = self._worker_seconds(evaluation, flops, hardware)
        seconds = worker_seconds
        if worker_seconds:
            seconds = worker_seconds / workers if workers else None
        return {
            "hardware": hardware,
            "workers": workers,
            "flops": flops,
            "memory_bytes": _memory_bytes(evaluation),
            "worker_hours": None if worker_seconds is None else worker_seconds / 3600,
            "seconds": seconds,
        }

    def _worker_seconds(self, evaluation: Evaluation, flops: float, hardware: str) -> float | None:
        """Scales the time of the model nearest in size on this hardware, engine and dtype."""
        alike = self._timings.filter(
            hardware=hardware, engine=evaluation.engine, dtype=evaluation.dtype
        )
        if alike.is_empty():
            return None
        distance = (pl.col("flops_per_token") / evaluation.flops_per_token).log().abs()
        nearest = alike.sort(distance, maintain_order=True).row(0, named=True)
        timed_flops = nearest["tokens_fed"] * nearest["flops_per_token"]
        return float(flops / timed_flops * nearest["worker_seconds"])

    def _hardware_and_workers(self, width: int) -> tuple[str, int | None]:
        executor = self._context.executor
        job = self._context.job
        describe = functools.partial(describe_hardware, executor.device, executor.threads, width)
        if not executor.is_one_machine:  # how far it will grow is not known
            return executor.ask(describe), job.workers
        if job.executor == "local":
            return describe(), 1
        devices = count_gpus() if executor.device == "gpu" else machine.cores() // executor.threads
        return describe(), job.workers or max(devices // width, 1)


def _memory_bytes(evaluation: Evaluation) -> int:
    """Returns the size of the weights, and of the keys and values of one window."""
    checkpoint = evaluation.checkpoint
    if checkpoint.own:
        return checkpoint.own.weight_bytes
    cache = cache_size(checkpoint, evaluation.engine, evaluation.dtype, evaluation.windowing.size)
    stays_packed = checkpoint.config.get("quantization_config")
    if checkpoint.is_gguf:
        stays_packed = evaluation.keeps_file_types
    weights = size_on_disk(checkpoint.weights) if stays_packed else None
    item_size = 4 if evaluation.dtype == "float32" else 2
    return (weights or _parameters(checkpoint) * item_size) + (cache or 0)


def _parameters(checkpoint: Checkpoint) -> int:
    config = checkpoint.config
    if checkpoint.is_gguf:
        return int(config["parameters"])

    def number(*keys: str, default: int) -> int:
        for key in keys:
            value = config.get(key)
            if isinstance(value, int) and value > 0:
                return value
        return default

    width = checkpoint.width
    layers = number("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=32)
    heads = number("num_attention_heads", "n_head", "n_heads", default=1)
    head_size = number("head_dim", default=width // heads)
    key_size = head_size * number("num_key_value_heads", default=heads)
    inner = number("moe_intermediate_size", "intermediate_size", "n_inner", default=4 * width)
    experts = number("num_local_experts", "num_experts", "n_routed_experts", default=1)

    attention = 2 * width * (head_size * heads + key_size)
    mlp = _mlp_matrices(checkpoint) * width * inner * experts
    tables = 1 if config.get("tie_word_embeddings", True) else 2
    return layers * (attention + mlp) + tables * width * (checkpoint.vocabulary or 0)


def _mlp_matrices(checkpoint: Checkpoint) -> int:
    config = checkpoint.config
    is_gemma = "gemma" in str(config.get("model_type"))
    is_gated = is_gemma or config.get("hidden_act") in ("silu", "swish")
    return 3 if is_gated else 2
