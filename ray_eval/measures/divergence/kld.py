"""A candidate's whole distribution against a reference's, which is rebuilt from hidden states."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ray_eval.engines.base import Engine, Scores, Window, by_window
from ray_eval.engines.head import Head, RunningSoftmax, rows_at_once, target_logprobs


@torch.inference_mode()
def score_keeping_states(engine: Engine, windows: Sequence[Window]) -> tuple[Head, list[Scores]]:
    """Adds `state`: the bytes of the final hidden state before each target, with nothing lost."""
    head, states = engine.head_and_states(windows)
    logprobs = head.reduce(states, _targets(windows, states.device), target_logprobs)
    return head, _fetched(windows, {"logprob": logprobs, "state": states.view(torch.uint8)})


@torch.inference_mode()
def score_against(
    engine: Engine,
    windows: Sequence[Window],
    head_on: Callable[[torch.device], Head],
    stored: np.ndarray[Any, Any],
) -> list[Scores]:
    """Adds what `compare` gives. The head and the `stored` states are the reference's."""
    head, states = engine.head_and_states(windows)
    reference = head_on(states.device)
    theirs = torch.tensor(stored, device=states.device).view(reference.weight.dtype)
    columns = theirs, states, _targets(windows, states.device)
    blocks = [
        compare(reference, p, head, q, targets)
        for p, q, targets in zip(*(c.split(rows_at_once(states)) for c in columns), strict=True)
    ]
    return _fetched(windows, {name: torch.cat([b[name] for b in blocks]) for name in blocks[0]})


def compare(
    reference: Head, theirs: Tensor, candidate: Head, ours: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    """KL(p‖q) is the mean under p of the logits' difference, plus that of the log-sum-exps.

    Rows that pad one vocabulary count in that model's own log-probs, and in nothing else.
    """
    shared = min(len(reference.weight), len(candidate.weight))
    p, q = (RunningSoftmax(targets, finds_top=True) for _ in range(2))
    gap = torch.zeros(len(targets), device=targets.device)
    both = zip(
        reference.tiles(theirs, stop=shared), candidate.tiles(ours, stop=shared), strict=True
    )
    for (first, of_p), (_, of_q) in both:
        difference = of_p - of_q
        q.add(first, of_q)
        gap = gap * p.add(first, of_p) + difference.mul_(of_p).sum(1)
    kld = gap.double() / p.total + q.log_total() - p.log_total()
    found = {
        "kld": kld.clamp(min=0).float(),
        "top": q.top,
        "reference_top": p.top,
        "reference_confidence": 1 / p.total,
    }
    for softmax, head, states in (p, reference, theirs), (q, candidate, ours):
        softmax.finds_top = False
        for first, logits in head.tiles(states, start=shared):
            softmax.add(first, logits)
    # The caller checks this array, so a broken KLD must show in it.
    logprobs = torch.where(kld.isfinite(), q.logprobs(), torch.nan)
    return found | {"logprob": logprobs, "reference_logprob": p.logprobs()}


def head_to_bytes(head: Head) -> bytes:
    tensors = {"weight": head.weight} | ({} if head.bias is None else {"bias": head.bias})
    tensors["settings"] = torch.tensor([head.scale, head.soft_cap or 0], dtype=torch.float64)
    return safetensors.torch.save({n: t.detach().cpu().contiguous() for n, t in tensors.items()})


def head_from_bytes(content: bytes, device: torch.device) -> Head:
    tensors = safetensors.torch.load(content)
    scale, soft_cap = tensors.pop("settings").tolist()
    placed = {name: tensor.to(device) for name, tensor in tensors.items()}
    return Head(placed["weight"], placed.get("bias"), scale, soft_cap or None)


def _targets(windows: Sequence[Window], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate([w.ids[w.targets] for w in windows])).to(device)


def _fetched(windows: Sequence[Window], tensors: dict[str, Tensor]) -> list[Scores]:
    return by_window(windows, **{name: tensor.cpu().numpy() for name, tensor in tensors.items()})
