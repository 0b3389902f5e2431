"""One model, one corpus, one protocol: checked, settled and given an identity."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from ray_eval.corpus.listing import CorpusFiles, find_corpus, refusing_unreadable
from ray_eval.engines import options
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.gguf_header import is_gguf
from ray_eval.errors import InputError, suggest
from ray_eval.fingerprints import digest
from ray_eval.job import (
    Job,
    Protocol,
    Setting,
    name_of,
    scores_in_part,
    settings_of,
    temperatures_of,
)
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.fleet import Absent, find_fleet
from ray_eval.models.sources import Merged, Source
from ray_eval.windows import RULES, Windowing

# Raising this makes every stored result stale. Do so only when results were wrong.
IDENTITY_VERSION = 1
_GGUF_ON_TORCH = "GGUF files run on torch. Use the engine auto or torch."


@dataclass(frozen=True, eq=False)
class Evaluation:
    checkpoint: Checkpoint
    corpus: CorpusFiles
    windowing: Windowing
    engine: str
    dtype: str
    """This and the engine may be `auto` until the cluster is known."""

    def __str__(self) -> str:
        return f"{self.checkpoint.name} on {self.corpus.name} ({self.windowing.protocol})"

    @property
    def options(self) -> dict[str, Any]:
        return self.checkpoint.given.engine_options

    @cached_property
    def id(self) -> str:
        """A hash of all that can change the answer, and of nothing else."""
        assert "auto" not in (self.engine, self.dtype)
        sources = self.checkpoint, self.checkpoint.tokenizer, self.corpus
        cut = self.windowing
        return digest(
            [
                IDENTITY_VERSION,
                [source.fingerprint for source in sources],
                [cut.protocol, cut.context, cut.stride, cut.max_windows],
                [self.engine, self.dtype, self.checkpoint.given.trust_remote_code],
                options.significant(self.options),
            ]
        )[:16]

    @property
    def weights(self) -> Source:
        weights = self.checkpoint.weights
        return replace(weights, dtype=self.dtype) if isinstance(weights, Merged) else weights

    @property
    def crosses_long_rope(self) -> bool:
        threshold = self.checkpoint.long_rope_from
        return threshold is not None and self.windowing.size > threshold

    def spec(self, device: str, threads: int) -> EngineSpec:
        return EngineSpec(
            engine=self.engine,
            model=str(self.checkpoint.weights),
            dtype=self.dtype,
            device=device,
            longest_window=self.windowing.size,
            vocabulary=self.checkpoint.vocabulary,
            threads=threads,
            trust_remote_code=self.checkpoint.given.trust_remote_code,
            options=self.options,
            own=self.checkpoint.own,
        )

    def names(self) -> dict[str, Any]:
        """The columns of `results` that differ when equal files go by other names."""
        return {
            "model": self.checkpoint.name,
            "corpus": self.corpus.name,
            "series": self.checkpoint.given.series,
            "step": self.checkpoint.given.step,
            "tags": list(self.checkpoint.given.tags),
            "model_source": str(self.checkpoint.weights),
            "tokenizer": str(self.checkpoint.tokenizer),
            "corpus_source": str(self.corpus.location),
        }

    def record(self) -> dict[str, Any]:
        """The columns of `results` that say how to repeat it."""
        return {
            "evaluation_id": self.id,
            **self.names(),
            **asdict(self.windowing),
            **self.corpus.record(),
            "join": self.windowing.rule.reading.join,
            "revision": self.checkpoint.fingerprint,
            "tokenizer_revision": self.checkpoint.tokenizer.fingerprint,
            "engine": self.engine,
            "dtype": self.dtype,
            "vocabulary": self.checkpoint.vocabulary,
            "quantization": self.checkpoint.quantization,
            "engine_options": json.dumps(self.options, sort_keys=True),
            "trust_remote_code": self.checkpoint.given.trust_remote_code,
        }


def expand(job: Job) -> tuple[list[Evaluation], list[Absent]]:
    """Every combination in the job, by model, and a gate's reference first; and what must wait.

    Refuses all that can be seen to be wrong without a cluster.
    """
    models = (job.gate.reference, *job.models) if job.gate else job.models
    for model in models:
        engine, name = model.engine or job.engine, name_of(model)
        if engine == "torch":
            check_torch_options(name, model.engine_options)
        if engine == "vllm" and is_gguf(model.source):
            raise InputError(f"{name}: {_GGUF_ON_TORCH}")
    with refusing_unreadable():
        corpora = _named_apart([find_corpus(corpus) for corpus in job.corpora])
        fleet = find_fleet(job)
    for corpus in (corpus for corpus in corpora if scores_in_part(corpus.given)):
        for protocol in (p for p in job.protocols if RULES[p.name].reading.join != "none"):
            raise InputError(
                f"{corpus.name} holds prompts or chats, and {protocol.name} would run them "
                "together. Use a protocol that keeps documents apart, such as sliding."
            )
    # A gate's models must see the same windows, so the tightest limit holds for all.
    tightest = min(fleet.checkpoints, key=lambda one: one.context_limit or math.inf, default=None)
    evaluations, absent = [], list(fleet.absent)
    for checkpoint in fleet.checkpoints:
        try:
            chosen = _engine(checkpoint, job), checkpoint.given.dtype or job.dtype
            cuts = [
                _settle(protocol, setting, tightest if job.gate and tightest else checkpoint)
                for protocol in job.protocols
                for setting in settings_of(protocol)
            ]
        except InputError as error:
            if job.gate or not checkpoint.is_match:
                raise
            absent.append(Absent(checkpoint.name, "failed", str(error)))
        else:
            evaluations += [
                Evaluation(checkpoint, corpus, cut, *chosen) for corpus in corpora for cut in cuts
            ]
    return evaluations, absent


def _engine(checkpoint: Checkpoint, job: Job) -> str:
    if (model := checkpoint.given).factory:
        return "torch"
    engine, given = model.engine or job.engine, model.engine_options
    if engine == "vllm" and checkpoint.is_gguf:
        raise InputError(f"{checkpoint.name}: {_GGUF_ON_TORCH}")
    needs_logits = job.gate or temperatures_of(job)
    needs_torch = needs_logits and options.hides_head(given) and not options.beyond_torch(given)
    return "torch" if engine == "auto" and needs_torch else engine


def distinct(settled: list[Evaluation]) -> list[Evaluation]:
    """Without those that the job asks for twice under the same names."""
    return list({(e.id, str(e)): e for e in settled}.values())


def check_torch_options(model: str, given: dict[str, Any], why_torch: str = "") -> None:
    for key in options.beyond_torch(given):
        cure = suggest(key, options.TORCH - {key})
        raise InputError(
            f"{model}: the torch engine cannot honour the engine option {key!r}{why_torch}. "
            + (cure if cure.startswith("Did") else "Remove it, or use vLLM.")
        )


def _settle(protocol: Protocol, setting: Setting, checkpoint: Checkpoint) -> Windowing:
    rule, limit = RULES[protocol.name], checkpoint.context_limit
    context = setting.context or min(rule.default_context, limit or rule.default_context)
    if limit and context > limit:
        raise InputError(
            f"{checkpoint.name} has a limit of {limit} tokens, below the context of {context}. "
            f"Use a context of at most {limit}."
        )
    stride = (setting.stride or context // 2) if rule.has_stride else None
    rule.check_stride(stride, context)
    return Windowing(protocol.name, context, stride, protocol.max_windows)


def _named_apart(corpora: list[CorpusFiles]) -> list[CorpusFiles]:
    """Two files called test.jsonl go by their whole paths."""
    uses = Counter(name for name, _ in {(corpus.name, corpus.location) for corpus in corpora})
    return [
        replace(corpus, name=corpus.given.name or str(corpus.location))
        if uses[corpus.name] > 1
        else corpus
        for corpus in corpora
    ]
