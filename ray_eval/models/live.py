"""A model that a training loop holds, and the tokenizer that it is given with."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from ray_eval.core.characters import numbered
from ray_eval.core.errors import InputError
from ray_eval.corpus.tokenizer import CharacterTable, HeldTokenizer
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.finding import find_tokenizer
from ray_eval.models.sources import NoSource, Source
from ray_eval.models.tokenizers import portable
from ray_eval.spec.job import Model, name_of

LIVE_MODULE = "a live module"
_WEIGHTS = NoSource(LIVE_MODULE)


@dataclass(frozen=True)
class Series:
    """Names the checkpoints that one evaluator is shown."""

    labels: Model
    """Has the series, the recipe and the tags."""
    tokenizer: Source | CharacterTable | HeldTokenizer

    def at(self, step: int | None, config: dict[str, Any], fingerprint: str = "") -> Checkpoint:
        given = live_model(self.labels, self.labels.series or "", step)
        name = name_of(given)
        return Checkpoint(name, given, fingerprint, _WEIGHTS, self.tokenizer, _WEIGHTS, config)


def live_model(labels: Model, series: str, step: int | None) -> Model:
    name = series if step is None else f"{series}/step-{step}"
    return Model(
        source=LIVE_MODULE,
        name=name,
        series=series,
        step=step,
        recipe=labels.recipe,
        tags=labels.tags,
    )


def given_tokenizer(given: Any) -> Source | CharacterTable | HeldTokenizer:
    if isinstance(given, str | os.PathLike):
        return find_tokenizer(os.fspath(given))
    try:
        if isinstance(given, Mapping | list | tuple):
            return CharacterTable(numbered(given))
        if hasattr(given, "bos_token_id"):
            return HeldTokenizer(given.name_or_path or type(given).__name__, portable(given))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The tokenizer cannot be used: {error}") from None
    cure = "Give a tokenizer of Transformers, the name or folder of one, or a list of characters."
    if isinstance(given, tokenizers.Tokenizer):
        cure = "Wrap it: PreTrainedTokenizerFast(tokenizer_object=..., eos_token=...)."
    raise InputError(f"A {type(given).__name__} does not declare its special tokens. {cure}")
