"""A model of the job, found: where its files are, and what its config says."""

from dataclasses import dataclass
from typing import Any

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.tokenizer import CharacterTable, HeldTokenizer
from ray_eval.engines.factories import OwnModel
from ray_eval.engines.served import Server
from ray_eval.models.sources import FolderSource, Source
from ray_eval.spec.engine_options import stretches_rope
from ray_eval.spec.job import Model

INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "use_cache")
LIMIT = "max_position_embeddings"
_LIMIT_KEYS = (
    LIMIT,
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_target_positions",
)
_DEEPEST = 256
# These count positions from the one after the padding token's id.
_ROBERTAS = ("roberta", "camembert", "data2vec-text", "xmod")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    given: Model
    fingerprint: str
    """A hash of all that makes its predictions: weights, adapters, config and code."""
    weights: Source
    tokenizer: Source | CharacterTable | HeldTokenizer
    outline: Source
    """The config without the weights."""
    config: dict[str, Any]
    """config.json with the job's overrides; for a multimodal model, its text part on top."""
    own: OwnModel | None = None
    is_match: bool = False
    """Whether a glob found it, so that what is wrong with it is no mistake in the job."""
    trained_length: int | None = None
    """Its limit before the job's overrides."""
    server: Server | None = None

    def _number(self, *keys: str) -> int | None:
        """Returns the first positive integer that the config has under one of the keys."""
        for key in keys:
            value = self.config.get(key)
            if isinstance(value, int) and value > 0:
                return value
        return None

    @property
    def architecture(self) -> str:
        """This hash is equal for checkpoints that differ only in their weights."""
        return digest({k: v for k, v in self.config.items() if k not in INCIDENTAL_KEYS})

    @property
    def context_limit(self) -> int | None:
        """A protocol's default context is capped at this."""
        limit = self._number(*_LIMIT_KEYS)
        padding = self.config.get("pad_token_id", 1)
        is_roberta = any(kind in str(self.config.get("model_type")) for kind in _ROBERTAS)
        return limit - (padding or 0) - 1 if limit and is_roberta else limit

    @property
    def longest_context(self) -> int | None:
        """A job may ask for no longer context than this."""
        if stretches_rope(self.given.engine_options):
            return None
        start = self.dynamic_rope_from
        if start:
            return max(int(start * self._rope["factor"]), self.context_limit or 0)
        return self.context_limit

    @property
    def engine_options(self) -> dict[str, Any]:
        """A raised limit must not reach a dynamic model, whose scaling would start there."""
        given: dict[str, Any] = self.given.engine_options
        start = self.dynamic_rope_from
        if start and (given.get("hf_overrides") or {}).get(LIMIT, 0) > start:
            return given | {"hf_overrides": given["hf_overrides"] | {LIMIT: start}}
        return given

    @property
    def unused_weights(self) -> tuple[str, ...]:
        """Weights that match these may go unused, as may the layers that the job cuts off."""
        overrides = self.engine_options.get("hf_overrides") or {}
        depth = overrides.get("num_hidden_layers") or overrides.get("n_layer")
        cut_off = range(depth, _DEEPEST) if isinstance(depth, int) else ()
        return (*self.given.unused_weights, *(f"*.{layer}.*" for layer in cut_off))

    @property
    def dynamic_rope_from(self) -> int | None:
        """Dynamic NTK scaling sets in past this length."""
        is_dynamic = self._rope_type == "dynamic" and "factor" in self._rope
        is_fixed = "alpha" in self._rope or "max_trained_positions" in self._rope
        if not is_dynamic or is_fixed:
            return None
        limits = [limit for limit in (self.trained_length, self._number(LIMIT)) if limit]
        return min(limits, default=None)

    @property
    def _rope(self) -> dict[str, Any]:
        return self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}

    @property
    def _rope_type(self) -> object:
        return self._rope.get("rope_type", self._rope.get("type"))

    @property
    def vocabulary(self) -> int | None:
        return self._number("vocab_size")

    @property
    def width(self) -> int:
        return self._number("hidden_size", "n_embd", "d_model") or 4096

    @property
    def is_gguf(self) -> bool:
        return isinstance(self.weights, FolderSource) and self.weights.is_gguf and not self.own

    @property
    def own_dtype(self) -> str:
        dtype = self.config.get("dtype") or self.config.get("torch_dtype")
        return dtype if dtype in ("bfloat16", "float16") else "float32"

    @property
    def quantization(self) -> str | None:
        stored = (self.config.get("quantization_config") or {}).get("quant_method")
        method = self.given.engine_options.get("quantization") or stored
        return str(method) if method else None

    @property
    def long_rope_from(self) -> int | None:
        """A LongRoPE model changes its rotary frequencies past this length."""
        if self._rope_type not in ("longrope", "su"):
            return None
        key = "original_max_position_embeddings"
        return self._number(key) or self._rope.get(key)

    def flops_per_token(self, context: int) -> int:
        """Returns a rough figure, for sizing shards and deadlines."""
        if self.own:
            return self.own.weight_bytes + 100 * self.own.vocabulary
        layers = self._number("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 32
        return 2 * self.width * (layers * (12 * self.width + context) + (self.vocabulary or 50_000))
