"""A candidate's whole distribution against a reference's, which is rebuilt from hidden states."""

import copy
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor

from ray_eval.engines.base import Engine, OwnKernels, Scores, TiledHead, Window, by_window
from ray_eval.engines.head import (
    Head,
    NoWeights,
    RunningSoftmax,
    reduce_tiled,
    rows_at_once,
    sent_to,
    target_logprobs,
)

Arrays = dict[str, NDArray[Any]]


class StoredHead(Protocol):
    def write(self, content: bytes) -> None: ...

    def read(self) -> bytes: ...


_REFERENCES: weakref.WeakKeyDictionary[object, tuple[StoredHead, Head]]
_REFERENCES = weakref.WeakKeyDictionary()


def score_keeping_states(
    engine: Engine, windows: Sequence[Window], store_head: StoredHead | None
) -> list[Scores]:
    """Adds `state`: the bytes of the final hidden state before each target, as its head got it."""
    if isinstance(engine, OwnKernels):
        if store_head:
            store_head.write(head_to_bytes([engine.head()]))
        return by_window(windows, **_keep_own(engine, windows))
    assert isinstance(engine, TiledHead)
    ranks = engine.with_states(windows, partial(_keep, _targets(windows), store_head is not None))
    if store_head:
        store_head.write(head_to_bytes([head for _, head in ranks if head]))
    return by_window(windows, **ranks[0][0])


def score_against(
    engine: Engine, windows: Sequence[Window], head: StoredHead, states: NDArray[np.uint8]
) -> list[Scores]:
    """Adds what `compare` gives. The head and the states are the reference's."""
    if isinstance(engine, OwnKernels):
        return by_window(windows, **_own_against(engine, windows, head, states))
    assert isinstance(engine, TiledHead)
    found, *_ = engine.with_states(windows, partial(_against, _targets(windows), head, states))
    return by_window(windows, **found)


def _keep(
    targets: NDArray[np.int64], wants_head: bool, head: Head, states: Tensor
) -> tuple[Arrays, Head | None]:
    logprobs = head.reduce(states, sent_to(states.device, targets), target_logprobs)
    found = _fetched(head, {"logprob": logprobs, "state": states.view(torch.uint8)})
    return found, _moved(head, torch.device("cpu")) if wants_head else None


def _against(
    targets: NDArray[np.int64],
    stored_head: StoredHead,
    stored_states: NDArray[np.uint8],
    head: Head,
    states: Tensor,
) -> Arrays:
    def prepare() -> tuple[Head, Tensor]:
        reference = _reference(stored_head, head, states.device, partial(part_beside, head))
        return reference, sent_to(states.device, stored_states)

    reference, sent = head.on_all_ranks_or_none(prepare)
    columns = sent.view(reference.weight.dtype), states, sent_to(states.device, targets)
    blocks = [
        compare(reference, p, head, q, ids)
        for p, q, ids in zip(*(c.split(rows_at_once(states)) for c in columns), strict=True)
    ]
    return _fetched(head, _joined(blocks))


def _keep_own(engine: OwnKernels, windows: Sequence[Window]) -> Arrays:
    blocks = []
    for targets, logits, states in engine.blocks(windows, with_states=True):
        assert states is not None
        logprobs = reduce_tiled(logits, targets, target_logprobs)
        blocks.append({"logprob": logprobs, "state": states.view(torch.uint8)})
    return _on_host(_joined(blocks))


def _own_against(
    engine: OwnKernels, windows: Sequence[Window], stored: StoredHead, states: NDArray[np.uint8]
) -> Arrays:
    blocks = []
    for targets, logits, _ in engine.blocks(windows):
        reference = _reference(stored, engine, logits.device, partial(replace, is_by_row=True))
        own_states, states = np.split(states, [len(targets)])
        p_states = sent_to(logits.device, own_states).view(reference.weight.dtype)
        blocks.append(compare(reference, p_states, NoWeights(logits.shape[1]), logits, targets))
    return _on_host(_joined(blocks))


def compare(
    reference: Head,
    p_states: Tensor,
    candidate: Head | NoWeights,
    q_states: Tensor,
    targets: Tensor,
) -> dict[str, Tensor]:
    """KL(p‖q) is the mean under p of the logits' difference, plus that of the log-sum-exps.

    Rows that pad one vocabulary count in that model's own log-probs, and in nothing else.
    """
    shared = min(reference.vocabulary, candidate.vocabulary)
    p = RunningSoftmax(targets, finds_top=True)
    q = RunningSoftmax(targets, finds_top=True)
    gap = torch.zeros(len(targets), device=targets.device)
    both = zip(
        reference.tiles(p_states, stop=shared), candidate.tiles(q_states, stop=shared), strict=True
    )
    for (first, of_p), (_, of_q) in both:
        difference = of_p - of_q
        q.add(first, of_q)
        gap = gap * p.add(first, of_p) + difference.mul_(of_p).sum(1)
    padded_p = copy.copy(p)
    padded_q = copy.copy(q)
    gather = candidate.gather
    gap = gather(gap * p.merge(gather)).sum(0)
    q.merge(gather)
    kld = gap.double() / p.total + q.log_total() - p.log_total()
    for softmax, head, states in (padded_p, reference, p_states), (padded_q, candidate, q_states):
        for first, logits in head.tiles(states, start=shared):
            softmax.add(first, logits)
        softmax.merge(gather)
    return {
        "kld": kld.clamp(min=0).float(),
        "top": q.top,
        "reference_top": p.top,
        "reference_confidence": 1 / p.total,
        # The caller checks this array, so a broken KLD must show in it.
        "logprob": torch.where(kld.isfinite(), padded_q.logprobs(), torch.nan),
        "reference_logprob": padded_p.logprobs(),
    }


def head_to_bytes(parts: Sequence[Head]) -> bytes:
    settings = torch.tensor([parts[0].scale, parts[0].soft_cap or 0], dtype=torch.float64)
    tensors = {"weight": torch.cat([p.weight for p in parts]).contiguous(), "settings": settings}
    biases = [part.bias for part in parts if part.bias is not None]
    if biases:
        tensors["bias"] = torch.cat(biases)
    return safetensors.torch.save(tensors)


def head_from_bytes(content: bytes) -> Head:
    tensors = safetensors.torch.load(content)
    scale, soft_cap = tensors["settings"].tolist()
    return Head(tensors["weight"], tensors.get("bias"), scale, soft_cap or None)


def part_beside(candidate: Head, reference: Head) -> Head:
    """Returns the reference's rows for this rank's ids. The last rank takes any beyond too."""
    is_last = candidate.first < candidate.end == candidate.vocabulary
    end = reference.vocabulary if is_last else candidate.end
    return reference.part(candidate.first, end, candidate.gather)


def _reference(
    stored: StoredHead,
    holder: object,
    device: torch.device,
    fit: Callable[[Head], Head],
) -> Head:
    """Reads it once, and keeps it for as long as the candidate's head or engine, `holder`."""
    if holder not in _REFERENCES or _REFERENCES[holder][0] != stored:
        _REFERENCES.pop(holder, None)
        _REFERENCES[holder] = stored, _moved(fit(head_from_bytes(stored.read())), device)
    return _REFERENCES[holder][1]


def _moved(head: Head, device: torch.device) -> Head:
    bias = None if head.bias is None else head.bias.detach().to(device)
    return replace(head, weight=head.weight.detach().to(device), bias=bias)


def _targets(windows: Sequence[Window]) -> NDArray[np.int64]:
    return np.concatenate([window.ids[window.targets] for window in windows])


def _fetched(head: Head, tensors: dict[str, Tensor]) -> Arrays:
    """All ranks have the same, so only the first hands it over."""
    return {} if head.first else _on_host(tensors)


def _on_host(tensors: dict[str, Tensor]) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _joined(blocks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
