"""One model, one corpus, one protocol, and the identity that they have together."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from ray_eval.core.fingerprints import digest
from ray_eval.core.versions import Versions
from ray_eval.corpus import shards
from ray_eval.corpus.listing import CorpusFiles
from ray_eval.engines import catalog
from ray_eval.engines.base import EngineSpec
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.sources import FolderSource, Merged, Source, templates_of
from ray_eval.spec.job import needs_chat_template
from ray_eval.spec.windows import TASK, Windowing
from ray_eval.steps.fixes import Fixes, fixes_to_corpus, fixes_to_model
from ray_eval.stopping.base import Rule
from ray_eval.store.columns import Row
from ray_eval.store.formats import Fix

# Raising this gives every result a new id. store/formats.py can outdate only some.
IDENTITY_VERSION = 1


@dataclass(frozen=True)
class Sampling:
    """How an evaluation stops short of the whole corpus."""

    seed: int
    rules: tuple[Rule, ...]
    is_by_domain: bool
    gate: str = ""
    """In a gate, a hash of the reference and the limits, on which the end depends too."""
    generation: int = 0

    @property
    def settings(self) -> Row:
        settings: Row = {"seed": self.seed, "precision": None, "precision_per_domain": None}
        for rule in self.rules:
            settings |= rule.settings
        return settings

    def id_within(self, whole_id: str) -> str:
        settings = self.settings | {"is_by_domain": self.is_by_domain, "gate": self.gate}
        return _in_generation(digest([whole_id, settings])[:16], self.generation)


@dataclass(frozen=True, eq=False)
class Evaluation:
    checkpoint: Checkpoint
    corpus: CorpusFiles
    windowing: Windowing
    engine: str
    dtype: str
    """This and the engine may be `auto` until they are chosen."""
    versions: Versions = field(default_factory=dict)
    """Of the libraries that will score it."""
    sampling: Sampling | None = None
    """None if it wants every document."""
    generation: int = 0
    """How many outdated results it follows, whose ids it must not take."""
    is_default_context: bool = False
    """Whether the job asked for no context, so that it has the model's own."""
    tokenized_as: "Evaluation | None" = None
    """A gate's reference, if this one takes the text as that one's tokenizer reads it."""
    seed: int = 0
    """The corpus's, with which a server's prompts and tokens are drawn."""
    begun_as: str | None = None
    """The fingerprint that its server had in the job that left it unfinished."""
    model_number: int = 0
    """Its model's place in the job. A gate's reference has the first."""

    def __str__(self) -> str:
        return f"{self.checkpoint.name} on {self.corpus.name} ({self.windowing.protocol})"

    @property
    def fingerprint(self) -> str:
        return self.begun_as or self.checkpoint.fingerprint

    @property
    def is_served(self) -> bool:
        return self.checkpoint.server is not None

    @property
    def options(self) -> dict[str, Any]:
        return self.checkpoint.given.engine_options

    @property
    def significant_options(self) -> dict[str, Any]:
        return catalog.named(self.engine).significant_options(self.options)

    @property
    def keeps_file_types(self) -> bool:
        return catalog.named(self.engine).keeps_file_types

    @property
    def is_task(self) -> bool:
        return self.windowing.protocol == TASK

    @property
    def reader(self) -> "Evaluation":
        """Returns the evaluation whose tokenizer reads its text."""
        return self.tokenized_as or self

    @cached_property
    def reading_alone(self) -> "Evaluation":
        has_own = self.tokenized_as and not self.is_served
        return replace(self, tokenized_as=None) if has_own else self

    @property
    def has_llama_cpp_tokenizer(self) -> bool:
        source = self.checkpoint.tokenizer
        is_gguf = isinstance(source, FolderSource) and source.is_gguf
        return is_gguf and catalog.named(self.engine).tokenizes_gguf

    @cached_property
    def id(self) -> str:
        """A hash of all that can change the answer, and of nothing else."""
        assert "auto" not in (self.engine, self.dtype)
        if self.sampling:
            return self.sampling.id_within(self.whole.id)
        has_chats = needs_chat_template(self.corpus.given)
        templates = templates_of(self.reader.checkpoint.tokenizer) if has_chats else ()
        more = [*templates, *fixes_to_corpus(self.corpus)]
        return _in_generation(self._hash([self.corpus.fingerprint], more), self.generation)

    @cached_property
    def scoring(self) -> str:
        """A hash of how it scores a document, whichever corpus that is in."""
        return self._hash([], [self.versions])

    @property
    def model_as_run(self) -> str:
        """A hash of its weights as they are loaded, whatever they score."""
        model = self.fingerprint, self.checkpoint.given.trust_remote_code
        settings = self.engine, self.dtype, self.significant_options
        return digest([model, settings, self.versions, *self._fixes_to_model])[:16]

    @property
    def fixes(self) -> list[Fix]:
        return [*self._fixes_to_model.values(), *fixes_to_corpus(self.corpus).values()]

    @property
    def _fixes_to_model(self) -> Fixes:
        return fixes_to_model(self.checkpoint, self.engine, self.windowing.protocol)

    @cached_property
    def whole(self) -> "Evaluation":
        return replace(self, sampling=None) if self.sampling else self

    @cached_property
    def successor(self) -> "Evaluation":
        """The same under another id, for when this one's result is outdated."""
        if not self.sampling:
            return replace(self, generation=self.generation + 1)
        sampling = replace(self.sampling, generation=self.sampling.generation + 1)
        return replace(self, sampling=sampling)

    @property
    def flops_per_token(self) -> int:
        return self.checkpoint.flops_per_token(self.windowing.size)

    def shard_tokens(self, device: str) -> int:
        if self.is_served:
            return shards.shard_tokens_of_server(self.windowing)
        return shards.shard_tokens(self.flops_per_token, device)

    @property
    def state_bytes(self) -> int:
        """What a gate's reference stores for a token, and for each row of its head."""
        dtype = catalog.named(self.engine).state_dtype(self.dtype, self.checkpoint.config)
        return self.checkpoint.width * (4 if dtype == "float32" else 2)

    def _hash(self, corpus: list[str], more: Iterable[object]) -> str:
        cut = self.windowing
        widens_head = self.dtype != "float32" and not self.checkpoint.own
        reader = self.reader.checkpoint.tokenizer.fingerprint, self.reader.has_llama_cpp_tokenizer
        return digest(
            [
                IDENTITY_VERSION,
                [self.fingerprint, self.checkpoint.tokenizer.fingerprint, *corpus],
                [cut.protocol, cut.context, cut.stride, cut.max_windows],
                [self.engine, self.dtype, self.checkpoint.given.trust_remote_code],
                self.significant_options,
                *more,
                *(["float32 head"] if widens_head else []),
                *self._fixes_to_model,
                *([reader] if self.tokenized_as else []),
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

    @property
    def feeds_past_long_rope(self) -> bool:
        threshold = self.checkpoint.long_rope_from
        return threshold is not None and self.windowing.size - 1 > threshold

    @property
    def crosses_dynamic_rope(self) -> bool:
        threshold = self.checkpoint.dynamic_rope_from
        return threshold is not None and self.windowing.size - 1 > threshold  # the last is not fed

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
            options=self.checkpoint.engine_options,
            own=self.checkpoint.own,
            server=self.checkpoint.server,
            unused_weights=self.checkpoint.unused_weights,
        )

    def names(self) -> Row:
        """Returns the columns of `results` that differ when equal files go by other names."""
        return {
            "model": self.checkpoint.name,
            "corpus": self.corpus.name,
            "series": self.checkpoint.given.series,
            "step": self.checkpoint.given.step,
            "recipe": self.checkpoint.given.recipe,
            "tags": list(self.checkpoint.given.tags),
            "model_source": str(self.checkpoint.weights),
            "tokenizer": str(self.reader.checkpoint.tokenizer),
            "corpus_source": str(self.corpus.location),
            "is_default_context": self.is_default_context,
        }

    def record(self) -> Row:
        """Returns the columns of `results` that say how to repeat it."""
        sampling = self.sampling.settings if self.sampling else {}
        return {
            "evaluation_id": self.id,
            **self.names(),
            **asdict(self.windowing),
            **self.corpus.record(),
            "join": self.windowing.rule.reading.join,
            "revision": self.checkpoint.fingerprint,
            "tokenizer_revision": self.reader.checkpoint.tokenizer.fingerprint,
            "engine": self.engine,
            "dtype": self.dtype,
            "vocabulary": self.checkpoint.vocabulary,
            "quantization": self.checkpoint.quantization,
            "engine_options": json.dumps(self.options, sort_keys=True),
            "trust_remote_code": self.checkpoint.given.trust_remote_code,
            "flops_per_token": None if self.is_served else self.flops_per_token,
            "sample_of": self.whole.id if self.sampling else None,
            **{name: sampling.get(name) for name in ("seed", "precision", "precision_per_domain")},
        }


def distinct(evaluations: Iterable[Evaluation]) -> list[Evaluation]:
    """Leaves out those that the job asks for twice under the same names."""
    return list({(one.id, str(one)): one for one in evaluations}.values())


def _in_generation(first_id: str, generation: int) -> str:
    return digest([first_id, generation])[:16] if generation else first_id
