"""Runs a factory's `torch.nn.Module`, which turns ids of (batch, length) into logits."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ray_eval.core.characters import numbered
from ray_eval.engines import cpu
from ray_eval.engines.base import EngineSpec, Scores, T, Window, by_window
from ray_eval.engines.batches import (
    Batcher,
    check_causal,
    predict_alike,
    sample_of,
    without_cudnn_attention,
)
from ray_eval.engines.factories import Factory, OwnModel
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.head import Gather, Head, Reducer, Tiles, reduce_whole, target_logprobs
from ray_eval.engines.isolation import isolated
from ray_eval.engines.parameters import count_in_module

_LOGITS_AT_ONCE = 2**26
_BATCH_TOKENS = 16384
_SAMPLE_TOKENS = 16
# `Module.to` would also make complex tensors real, so these methods are used.
_CASTS = {"float32": "float", "float16": "half", "bfloat16": "bfloat16"}


class ModuleEngine:
    method = "its own forward pass"
    can_swap = True

    def __init__(self, spec: EngineSpec) -> None:
        self._imports = ExitStack()
        self.swap(spec)

    def close(self) -> None:
        self._imports.close()
        del self._module

    def swap(self, spec: EngineSpec) -> None:
        assert spec.own
        self._imports.close()  # the code may have been edited since the last checkpoint
        with ExitStack() as imports:
            imports.enter_context(spec.own.factory.importable())
            self._load(spec)
            self._imports = imports.pop_all()  # it stays open, since a forward pass may import

    def _load(self, spec: EngineSpec) -> None:
        assert spec.own
        cpu.set_up(spec.threads)
        module, characters = _make(spec.own.factory, spec.model)
        made = spec.own.factory.code(), _hash(module), characters
        if made != (spec.own.code, spec.own.weights, spec.own.characters):
            raise ValueError(
                "its factory gave a worker another model or table than it gave before. Seed "
                "whatever it draws, and leave no buffer uninitialized. If a file that it reads has "
                "changed, use --rescore."
            )
        self.parameters = count_in_module(module)
        self._device = torch.device("cuda" if spec.device == "gpu" else "cpu")
        self._dtype = getattr(torch, spec.dtype)
        self._vocabulary = spec.own.vocabulary
        if spec.own.factory.pickled and _would_change(module, self._device, self._dtype):
            module = copy.deepcopy(module)  # it may be one that the caller goes on using
        self._module = getattr(module.to(self._device), _CASTS[spec.dtype])()
        self.hardware = describe_hardware(spec.device, torch.get_num_threads())
        tokens = spec.batch_tokens(min(_BATCH_TOKENS, _LOGITS_AT_ONCE // self._vocabulary))
        self._batcher = Batcher(tokens, self._device)
        self._check(min(spec.longest_window - 1, _SAMPLE_TOKENS))

    @torch.inference_mode()
    def _check(self, length: int) -> None:
        sample = sample_of(self._vocabulary, length).to(self._device)
        both = _logits(self._module, sample)
        check_causal(both, self._dtype)
        alone = _logits(self._module, sample[1:])
        # This finds a recurrent layer without batch_first, or a module that keeps its state.
        if not predict_alike(both[1:], alone, self._dtype):
            raise ValueError(
                "one sequence's logits depend on others. It must take ids of (batch, length), and "
                "keep no state between calls."
            )

    def score(self, windows: Sequence[Window]) -> list[Scores]:
        logprobs = self.reduce_logits(windows, target_logprobs)
        return by_window(windows, logprob=logprobs.cpu().numpy())

    @torch.inference_mode()
    def reduce_logits(self, windows: Sequence[Window], reducer: Reducer) -> Tensor:
        return self._batcher.rows(windows, partial(self._reduced, reducer))

    @torch.inference_mode()
    def with_states(self, windows: Sequence[Window], work: Callable[[Head, Tensor], T]) -> list[T]:
        """Its logits stand in for states, under a head that changes nothing."""
        logits = self.reduce_logits(windows, _finite_logits)
        identity = torch.eye(self._vocabulary, dtype=self._dtype, device=self._device)
        return [work(Head(identity), logits.to(self._dtype))]

    def _reduced(self, reducer: Reducer, fed: Tensor, places: Tensor, targets: Tensor) -> Tensor:
        logits = _logits(self._module, fed).flatten(0, 1)[places]
        return reduce_whole(logits, targets, reducer)


def describe(factory: Factory, checkpoint: str) -> OwnModel:
    """Calls the factory, and returns what identifies the model that it makes."""
    with isolated(), factory.importable():
        module, characters = _make(factory, checkpoint)
        hashed = _hash(module)
        saved = list(_tensors(module.state_dict().values()))
        device = saved[0].device if saved else torch.device("cpu")
        with torch.inference_mode():
            logits = _logits(module, torch.zeros((1, 1), dtype=torch.long, device=device))
    vocabulary = logits.shape[2]
    if characters and max(characters.values()) >= vocabulary:
        raise ValueError(
            f"it gives {vocabulary} logits, but its table has the id {max(characters.values())}."
        )
    size = sum({tensor.data_ptr(): tensor.nbytes for tensor in saved}.values())  # ties count once
    return OwnModel(factory, factory.code(), hashed, size, vocabulary, characters)


def _make(factory: Factory, checkpoint: str) -> tuple[nn.Module, dict[str, int] | None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # so that an untrained model is the same everywhere
        function = factory.function()
        module = function(checkpoint) if checkpoint else function()
    characters = None
    if isinstance(module, tuple) and len(module) == 2:
        module, characters = module
    if not isinstance(module, nn.Module):
        raise TypeError(f"it returned a {type(module).__name__}. Return (module, characters).")
    if characters is not None:
        characters = numbered(characters)
    return module.eval(), characters


def _would_change(module: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    return any(
        tensor.device.type != device.type or (tensor.is_floating_point() and tensor.dtype != dtype)
        for tensor in (*module.parameters(), *module.buffers())
    )


def logits_in(output: Any) -> Any:
    """Takes the logits from what a forward pass returned."""
    if isinstance(output, tuple | list):
        return output[0]
    return getattr(output, "logits", output)


@without_cudnn_attention()
def _logits(module: nn.Module, ids: Tensor) -> Tensor:
    try:
        output = module(ids)
    except (IndexError, AssertionError, RuntimeError) as error:
        if "memory" in str(error):
            raise
        raise ValueError(
            f"its forward pass failed on {ids.shape[1]} token(s) ({error}). If it takes fewer, "
            "set context_limit."
        ) from error
    logits = logits_in(output)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
        raise ValueError(
            f"ids of {tuple(ids.shape)} gave {tuple(getattr(logits, 'shape', ()))}. Its forward "
            "pass must return logits of (batch, length, vocabulary), for every position."
        )
    return logits


def _finite_logits(tiles: Tiles, _: Tensor, __: Gather) -> Tensor:
    ((_first, logits),) = tiles
    return logits.clamp(min=-1e4)


def _hash(module: nn.Module) -> str:
    """Hashes its structure, its weights and buffers, and its layers' numeric attributes."""
    numbers = []
    for layer in module.modules():
        attributes = vars(layer).items()
        numbers += [(name, value) for name, value in attributes if type(value) in (int, float)]
    structure = re.sub(" at 0x[0-9a-f]+", "", repr([module, numbers]))
    hashed = hashlib.sha256(structure.encode())
    for tensor in _tensors([*module.state_dict().values(), *module.buffers()]):
        plain = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        hashed.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        flat = plain.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        hashed.update(flat.view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _tensors(values: Iterable[object]) -> Iterator[Tensor]:
    """Yields the tensors among the values, and in the tuples of quantized layers."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value
