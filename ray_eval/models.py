"""Finds a model's files and reads its config, without loading weights or importing torch."""

import io
import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ray_eval.engines.gguf_header import is_gguf, parts_of, read_header
from ray_eval.errors import InputError, summarize
from ray_eval.files import Location
from ray_eval.fingerprints import checksums, digest
from ray_eval.job import Model

# What a folder's fingerprint covers. A trainer's optimizer state and logs are not the model.
_SHARED = ("config.json", "*.py")
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.index.json", "*quant*.json", "adapter_*")
_TRAINER = ("optimizer*", "scheduler*", "scaler*", "rng_state*", "training_args*")
_VOCABULARY = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_TOKENIZER = (*_VOCABULARY, "tokenizer*", "merges.txt", "*_tokens*.json", "chat_template*")

_INCIDENTAL_KEYS = ("_name_or_path", "transformers_version", "use_cache")
_LIMIT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_target_positions",
)


@dataclass(frozen=True)
class HubSource:
    """Files on the Hugging Face hub, known by their commit."""

    repository: str
    fingerprint: str

    def __str__(self) -> str:
        return self.repository


@dataclass(frozen=True)
class FolderSource:
    """Files in a folder, on disk or in a bucket, known by their content."""

    folder: Location
    sizes: tuple[tuple[str, int], ...]
    fingerprint: str

    def __str__(self) -> str:
        return str(self.folder / self.gguf if self.gguf else self.folder)

    @property
    def gguf(self) -> str | None:
        """The name of the GGUF file, or of the first of a split one."""
        return next((name for name, _ in self.sizes if is_gguf(name)), None)

    def has_changed(self) -> bool:
        try:
            return _fingerprint(self.folder, dict(self.sizes)) != self.fingerprint
        except FileNotFoundError:
            return True


Source = HubSource | FolderSource


@dataclass(frozen=True)
class Checkpoint:
    """A model of the job, found."""

    name: str
    given: Model
    weights: Source
    tokenizer: Source
    outline: Source
    """The config without the weights."""
    config: dict[str, Any]
    """config.json with the job's overrides; for a multimodal model, its text part on top."""

    def _number(self, *keys: str) -> int | None:
        values = (self.config.get(key) for key in keys)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    @property
    def architecture(self) -> str:
        """Equal for checkpoints that differ only in their weights."""
        return digest({k: v for k, v in self.config.items() if k not in _INCIDENTAL_KEYS})

    @property
    def context_limit(self) -> int | None:
        return self._number(*_LIMIT_KEYS)

    @property
    def vocabulary(self) -> int | None:
        return self._number("vocab_size")

    @property
    def width(self) -> int:
        return self._number("hidden_size", "n_embd", "d_model") or 4096

    @property
    def is_gguf(self) -> bool:
        return isinstance(self.weights, FolderSource) and self.weights.gguf is not None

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
        """The length past which a LongRoPE model changes its rotary frequencies."""
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling") or {}
        if rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
            return None
        key = "original_max_position_embeddings"
        return self._number(key) or rope.get(key)

    def flops_per_token(self, context: int) -> int:
        """A rough figure, for sizing shards and deadlines."""
        layers = self._number("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 32
        return 2 * self.width * (layers * (12 * self.width + context) + (self.vocabulary or 50_000))


def size_on_disk(source: Source) -> int | None:
    """The bytes of the weights. Those of a hub model are known where it has been loaded."""
    if isinstance(source, FolderSource):
        sizes = dict(source.sizes)
    else:
        config = huggingface_hub.try_to_load_from_cache(
            source.repository, "config.json", revision=source.fingerprint
        )
        sizes = Location(str(Path(config).parent)).files() if isinstance(config, str) else {}
    # Some folders hold the weights in several forms, of which a loader takes the first.
    forms = (".gguf", ".safetensors", ".bin")
    totals = (sum(size for n, size in sizes.items() if n.lower().endswith(form)) for form in forms)
    return next(filter(None, totals), None)


def find_checkpoint(model: Model) -> Checkpoint:
    weights = _find(model.source, model.revision, _WEIGHTS)
    config = _read_config(weights)
    overrides = model.engine_options.get("hf_overrides") or {}
    if not isinstance(overrides, dict):
        raise InputError(f"{weights}: hf_overrides must hold keys of config.json with values.")
    config |= overrides

    on_hub = isinstance(weights, HubSource)
    outline = weights if on_hub else _find(model.source, None, _TOKENIZER)
    tokenizer = _find(model.tokenizer, None, _TOKENIZER) if model.tokenizer else outline
    # Transformers makes an empty tokenizer from a folder that has none, and says nothing.
    if isinstance(tokenizer, FolderSource) and not any(
        _matches(name, _VOCABULARY) or is_gguf(name) for name, _ in tokenizer.sizes
    ):
        raise InputError(
            f"{tokenizer} holds no tokenizer. Save one there, or name one with the model's "
            "'tokenizer' key."
        )
    name = model.source.rstrip("/") + (f"@{model.revision}" if model.revision else "")
    config |= config.get("text_config") or {}
    return Checkpoint(model.name or name, model, weights, tokenizer, outline, config)


def _find(source: str, revision: str | None, patterns: tuple[str, ...]) -> Source:
    folder = Location.parse(source)
    if is_gguf(folder.name) and not folder.is_folder():
        return _find_gguf(folder, revision)
    if folder.is_local and not Path(folder.path).exists() and source[0] not in "./~":
        return _find_on_hub(source, revision)
    if not folder.is_folder():
        raise InputError(
            f"{folder} is not a folder. Give the one with config.json, or a .gguf file."
        )
    if revision:
        raise InputError(f"{folder} is a folder, which has no revisions. Remove 'revision'.")
    sizes = {
        n: size
        for n, size in folder.files().items()
        if _matches(n, patterns + _SHARED) and not _matches(n, _TRAINER)
    }
    return FolderSource(folder, tuple(sizes.items()), _fingerprint(folder, sizes))


def _find_gguf(file: Location, revision: str | None) -> FolderSource:
    if revision:
        raise InputError(f"{file} is a file, which has no revisions. Remove 'revision'.")
    folder, sizes = file.parent, {}
    for name in parts_of(file.name):
        if (size := (folder / name).size()) is None:
            raise InputError(
                f"{folder / name}: no such file. A GGUF model is read from a disk or a bucket, "
                "with all its parts in one folder."
            )
        sizes[name] = size
    return FolderSource(folder, tuple(sizes.items()), _fingerprint(folder, sizes))


def _gguf_config(source: FolderSource, name: str) -> dict[str, Any]:
    """As much of a config.json as the driver needs."""
    try:
        with io.BufferedReader((source.folder / name).open(), 2**22) as file:
            header = read_header(file)
    except ValueError as error:
        raise InputError(f"{source}: {error}. Download or convert it again.") from None
    if (count := header.metadata.get("split.count") or 1) != len(source.sizes):
        raise InputError(f"{source} is one of {count} parts. Keep the names that they came with.")
    return {
        "model_type": header.metadata.get("general.architecture"),
        "max_position_embeddings": header.of_model("context_length"),
        "hidden_size": header.of_model("embedding_length"),
        "num_hidden_layers": header.of_model("block_count"),
        "vocab_size": header.of_model("vocab_size") or header.metadata.get("tokenizer.ggml.tokens"),
        "quantization_config": {"quant_method": "gguf"},
    }


def _find_on_hub(source: str, revision: str | None) -> HubSource:
    repository, _, named = source.partition("@")
    if named and revision and named != revision:
        raise InputError(f"{source} also has the revision {revision!r}. Give one of the two.")
    revision = named or revision
    try:
        commit = huggingface_hub.resolve_revision(
            repository, revision=revision, local_files_only=huggingface_hub.is_offline_mode()
        ).resolved
    except hub_errors.RevisionNotFoundError:
        raise InputError(f"{repository} has no revision {revision!r}. Check the name.") from None
    except hub_errors.RevisionResolutionError:
        raise InputError(
            f"{source} is not a folder or a cached model, and the hub is out of reach. Check the "
            "name, or run once with a network and without HF_HUB_OFFLINE."
        ) from None
    except (hub_errors.HfHubHTTPError, hub_errors.HFValidationError):
        raise InputError(
            f"{source} is neither a folder nor a model that you can read on the hub. Check the "
            "name. For a private or gated model, set HF_TOKEN."
        ) from None
    return HubSource(repository, commit)


def _read_config(source: Source) -> dict[str, Any]:
    if isinstance(source, FolderSource) and source.gguf:
        return _gguf_config(source, source.gguf)
    try:
        if isinstance(source, FolderSource):
            file = source.folder / "config.json"
        else:
            file = Location.parse(
                huggingface_hub.hf_hub_download(
                    source.repository, "config.json", revision=source.fingerprint
                )
            )
        return dict(json.loads(file.read()))
    except hub_errors.GatedRepoError:
        raise InputError(f"{source} is gated. Accept its terms, and set HF_TOKEN.") from None
    except (OSError, ValueError, TypeError, hub_errors.EntryNotFoundError) as error:
        raise InputError(
            f"{source} has no readable config.json ({summarize(error)}). Give a model as "
            "Transformers saves it."
        ) from None


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _fingerprint(folder: Location, sizes: dict[str, int]) -> str:
    sums = checksums(folder / name for name in sizes)
    # A GGUF file's name is the model's name, and no part of its identity.
    return digest(sums if any(map(is_gguf, sizes)) else dict(zip(sizes, sums, strict=True)))
