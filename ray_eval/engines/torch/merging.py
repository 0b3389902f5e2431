"""Saves a base with a PEFT adapter merged in as a Transformers model, which any engine can load."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel

from ray_eval.engines.base import EngineSpec
from ray_eval.engines.head import agree
from ray_eval.engines.torch.counting import WAS_TIED
from ray_eval.engines.torch.loading import load_model, without_progress_bars
from ray_eval.engines.torch.model import logits

# When PEFT saves whole embeddings, it saves these a second time, under names that it never loads.
_SECOND_COPY = re.compile(r"(.*\.(modules_to_save|token_adapter))\.\w+")


@torch.no_grad()
@without_progress_bars()
def save_merged(base: EngineSpec, adapter: str, revision: str | None, target: Path) -> None:
    """The base is first resized to its spec's vocabulary, if that is set."""
    model = load_model(base)
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # about merging them tied
        torch.default_generator.manual_seed(0)  # new rows that the adapter lacks are drawn
        if base.vocabulary:
            model.resize_token_embeddings(base.vocabulary)
        adapted = _adapted(model, adapter, revision)

    vocabulary = model.config.get_text_config().vocab_size
    sample = torch.randint(vocabulary, (1, 8), generator=torch.Generator().manual_seed(0))
    expected = logits(adapted, sample).float()
    # Only now, since what PEFT does to the head depends on whether it is tied.
    _untie(model)
    merged = adapted.merge_and_unload()
    if not agree(logits(merged, sample).float(), expected, merged.dtype):
        raise ValueError("merging changes what this adapter predicts. Give a plain LoRA adapter.")
    merged.save_pretrained(target)


def _adapted(model: Any, adapter: str, revision: str | None) -> Any:
    config = PeftConfig.from_pretrained(adapter, revision=revision)
    if config.is_prompt_learning:
        raise ValueError("its adapter is a learned prompt, which cannot be merged into weights.")
    adapted = PeftModel(model, config)
    report = adapted.load_adapter(adapter, "default", torch_device="cpu", revision=revision)
    # PEFT only warns of these, and would leave the base as it is.
    unfit = [name for name in report.unexpected_keys if not _is_second_copy(name, adapted)]
    unfit += report.missing_keys
    if unfit:
        raise ValueError(f"{len(unfit)} of the adapter's weights do not fit, such as {unfit[0]}.")
    return adapted.eval()


def _is_second_copy(name: str, adapted: Any) -> bool:
    match = _SECOND_COPY.fullmatch(name)
    return match is not None and match[1] in dict(adapted.named_modules())


def _untie(model: Any) -> None:
    """Gives each layer weights of its own, so that merging into one spares the others."""
    seen = set()
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in seen:
                setattr(layer, name, torch.nn.Parameter(weight.clone()))
            seen.add(weight)
    setattr(model.config, WAS_TIED, getattr(model.config, "tie_word_embeddings", False))
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False
