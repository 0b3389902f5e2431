"""The ordinary forward pass of Transformers, a window at a time, with whole distributions."""

import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from ray_eval.check.outcomes import Outcome
from ray_eval.check.subjects import Subject
from ray_eval.engines.base import Window
from ray_eval.engines.torch.loading import attention_for, class_for


@torch.inference_mode()
def plain_pass(subject: Subject, dtype: str, device: str) -> Outcome:
    """Its values are `logprob`, `entropy` and `kld`, the last from the subject's reference."""
    model = _load(subject, subject.model, dtype, device)
    reference = _load(subject, subject.reference, dtype, device) if subject.is_tiny else None
    _logits(model, subject.windows[0])
    rows, seconds = [], 0.0
    for window in subject.windows:
        began = time.perf_counter()
        q = _logits(model, window).log_softmax(1)
        targets = torch.tensor(window.ids[window.targets], device=q.device)
        logprobs = q.gather(1, targets[:, None])[:, 0].cpu()
        seconds += time.perf_counter() - began
        p = _logits(reference, window).log_softmax(1) if reference else q
        entropy, kld = torch.special.entr(q.exp()), torch.where(p == q, 0, p.exp() * (p - q))
        rows.append(torch.stack([logprobs, entropy.sum(1).cpu(), kld.sum(1).cpu()]))
    values = dict(zip(("logprob", "entropy", "kld"), torch.cat(rows, 1).numpy(), strict=True))
    return Outcome("ordinary forward pass", values, seconds)


def _load(subject: Subject, model: str, dtype: str, device: str) -> Any:
    source = {"revision": subject.revision, "trust_remote_code": subject.trust_remote_code}
    config = AutoConfig.from_pretrained(model, **source)
    how = {"attn_implementation": attention_for(config), "dtype": getattr(torch, dtype)}
    # What the cards cannot hold waits in the host's memory.
    placing = {"device_map": "auto"} if device == "gpu" else {}
    return class_for(config).from_pretrained(model, **source, **how, **placing).eval()


def _logits(model: Any, window: Window) -> Tensor:
    fed = torch.tensor(window.ids[None, :-1], device=model.device)
    logits: Tensor = model(input_ids=fed, use_cache=False).logits[0]
    return logits[torch.tensor(window.targets[1:], device=logits.device)].float()
