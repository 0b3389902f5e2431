"""Adds a LoRA adapter into its base's weights, so that either engine loads an ordinary model."""

from pathlib import Path
from typing import Any

import torch

from ray_eval.engines.base import EngineSpec
from ray_eval.engines.head import agree
from ray_eval.engines.torch.loading import load_model, without_progress_bars
from ray_eval.engines.torch.model import logits


@torch.no_grad()
@without_progress_bars()
def save_merged(base: EngineSpec, adapter: str, revision: str | None, target: Path) -> None:
    from peft import PeftConfig, PeftModel

    model = load_model(base)
    _untie(model)
    adapted = PeftModel(model, PeftConfig.from_pretrained(adapter, revision=revision))
    report = adapted.load_adapter(adapter, "default", torch_device="cpu", revision=revision)
    # PEFT only warns of these, and would leave the base as it is.
    if unfit := [*report.unexpected_keys, *report.missing_keys]:
        raise ValueError(f"{len(unfit)} of the adapter's weights do not fit, such as {unfit[0]}.")

    size = model.config.get_text_config().vocab_size
    sample = torch.randint(size, (1, 8), generator=torch.Generator().manual_seed(0))
    expected = logits(adapted.eval(), sample).float()
    merged = adapted.merge_and_unload()
    if not agree(logits(merged, sample).float(), expected, merged.dtype):
        raise ValueError("merging changes what this adapter predicts. Give a plain LoRA adapter.")
    merged.save_pretrained(target)


def _untie(model: Any) -> None:
    """An adapter on the head must not change the embeddings too."""
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
