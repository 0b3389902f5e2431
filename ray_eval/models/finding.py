"""Finds a model's files and reads its config, without loading weights or importing torch."""

import io
import itertools
import json
import re
import threading
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ray_eval.core.errors import BrokenModel, EvaluationError, HubUnavailable, InputError, summarize
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums, digest
from ray_eval.corpus.characters import CharacterTable
from ray_eval.engines.torch.gguf_files import parts_of, read_header
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.checkpoint import LIMIT, Checkpoint
from ray_eval.models.modules import find_own, fingerprint_of
from ray_eval.models.sources import (
    Converted,
    FolderSource,
    HubSource,
    Merged,
    NoSource,
    Restored,
    Source,
)
from ray_eval.models.state_dicts import METADATA, OF_TRAINERS, is_state_dict, state_files
from ray_eval.spec.engine_options import is_gguf
from ray_eval.spec.job import Model, name_of

# What a folder's fingerprint covers. A trainer's optimizer state and logs are not the model.
_SHARED = ("config.json", "*.py")
_TENSORS = ("*.safetensors", "*.bin", "*.pt", "*.pth")
# vLLM reads params.json in place of config.json where the weights are in Mistral's own format.
_WEIGHTS = (*_TENSORS, "*.index.json", "*quant*.json", "adapter_*", "params.json")
VOCABULARY = ("tokenizer.json", "vocab*", "*.model", "*.tiktoken", "tekken.json")
_TOKENIZER = (*VOCABULARY, "tokenizer*", "merges.txt", "*_tokens*.json", "chat_template*")
_ADAPTER = "adapter_config.json"
_NESTED = ("text_config", "quantization_config", "rope_parameters", "rope_scaling")
_TEMPLATES = "additional_chat_templates"
_SCRIPTS = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".cfg", ".conf", ".ini", ".gin")
_CONVERTING = threading.Lock()  # a conversion may take all the memory there is

Files = HubSource | FolderSource
Outlines = Callable[[str], Location]
"""By its fingerprint, where a converted checkpoint's config and tokenizer are kept."""


def find_checkpoint(model: Model, cache: CheckpointCache, outlines: Outlines) -> Checkpoint:
    """Only a factory, or a convert command that is new to this store, is run."""
    if model.factory:
        return _own(model, cache)
    weights: Source
    if model.convert:
        weights = _converted(model)
        outline = own_tokenizer = _outline(weights, outlines(weights.fingerprint), cache)
        config = _read_json(outline, "config.json")
    elif restored := _restored(model):
        weights, outline = restored, _without_weights(restored.base)
        beside = None if restored.given.file else _without_weights(restored.given)
        own_tokenizer = beside if beside and _has_vocabulary(beside) else outline
        config = _read_config(restored.base)
    else:
        weights = files = _find(model.source, model.revision, _WEIGHTS)
        outline = own_tokenizer = _without_weights(files)
        if adapter := _adapter_config(model, files):
            base = _base(model, adapter)
            weights = Merged(files, base, model.trust_remote_code, model.unused_weights)
            files, outline = base, _without_weights(base)
            own_tokenizer = own_tokenizer if _has_vocabulary(own_tokenizer) else outline
        config = _read_config(files)
        if adapter and config.get("quantization_config"):
            raise BrokenModel(f"{model.source}: its base is quantized. Name another with 'base'.")

    overrides = model.engine_options.get("hf_overrides") or {}
    if not isinstance(overrides, dict):
        raise InputError(f"{weights}: hf_overrides must hold keys of config.json with values.")
    own_limit = config.get(LIMIT)
    config |= overrides
    for key in (key for key in _NESTED if not isinstance(config.get(key) or {}, dict)):
        raise BrokenModel(f"{weights}: {key} in config.json must hold keys with values. Fix it.")
    config |= config.get("text_config") or {}
    tokenizer = _tokenizer(model, own_tokenizer)
    found = weights.fingerprint, weights, tokenizer, outline, config
    return Checkpoint(name_of(model), model, *found, trained_length=own_limit)


def find_tokenizer(source: str) -> Files:
    return _tokenizer(Model(source=source, tokenizer=source), None)


def _tokenizer(model: Model, own: Files | None) -> Files:
    found = _find(model.tokenizer, None, _TOKENIZER) if model.tokenizer else own
    # Transformers makes an empty tokenizer from a folder that has none, and says nothing.
    if found is None or (isinstance(found, FolderSource) and not _has_vocabulary(found)):
        raise BrokenModel(
            f"{model.tokenizer or name_of(model)} holds no tokenizer. "
            + ("Save one there" if found else "Have its factory return (module, characters)")
            + ", or name one with the model's 'tokenizer' key."
        )
    return found


def _has_vocabulary(files: Files) -> bool:
    if isinstance(files, HubSource):
        return _on_hub(files, "tokenizer_config.json") is not None
    return files.is_gguf or any(_matches(name, VOCABULARY) for name, _ in files.sizes)


def _without_weights(files: Files) -> Files:
    is_whole = isinstance(files, HubSource) or files.is_gguf
    return files if is_whole else _find(str(files), None, _TOKENIZER)


# A user's own module.


def _own(model: Model, cache: CheckpointCache) -> Checkpoint:
    files = _everything(model.source) if model.source else NoSource(name_of(model))
    own = find_own(model, files, cache)
    is_table = own.characters and not model.tokenizer
    tokenizer = CharacterTable(own.characters or {}) if is_table else _tokenizer(model, None)
    config = {
        "vocab_size": own.vocabulary,
        "hidden_size": own.vocabulary,  # its logits stand in for hidden states
        "max_position_embeddings": model.context_limit,
    }
    return Checkpoint(
        name_of(model), model, fingerprint_of(own, files), files, tokenizer, files, config, own
    )


def _everything(source: str) -> FolderSource:
    """A file, or all in a folder, since there is no telling which of them matter."""
    place = Location.parse(source)
    if (size := place.size()) is not None:
        return FolderSource.of(place.parent, {place.name: size}, place.name)
    if not (sizes := place.files(recursive=True)):
        raise InputError(f"{place}: no such checkpoint. Give a file, or a folder of files.")
    return FolderSource.of(place, sizes)


# A trainer's own format.


def _converted(model: Model) -> Converted:
    assert model.convert
    given, folder = _everything(model.source), Path(model.code or ".").absolute()
    # A file may be named as in `--config=cfg.yaml`, `-m tools.convert` or `sh -c 'python x.py'`.
    words = [w for word in model.convert for w in dict.fromkeys([word, *re.split(r"[=,\s]", word)])]
    words += [
        f"{b.replace('.', '/')}.py" for a, b in itertools.pairwise(model.convert) if a == "-m"
    ]
    named = (Location(str(folder / w)) for w in words if w.endswith(_SCRIPTS))
    sums = checksums(script for script in named if script.size())
    fingerprint = digest(["converted", given.fingerprint, model.convert, sums])
    return Converted(given, model.convert, str(folder), fingerprint)


def _outline(weights: Converted, folder: Location, cache: CheckpointCache) -> Files:
    """Its config and tokenizer stay in the store, so that a later night need not convert it."""
    if cache.occasion or (folder / "config.json").size() is None:
        try:
            with _CONVERTING, cache.hold(weights) as (made, _):
                wanted = *_TOKENIZER, *_SHARED, f"{_TEMPLATES}/*"
                names = [n for n in Location(made).files(recursive=True) if _matches(n, wanted)]
                folder.delete()
                for name in sorted(names, key="config.json".__eq__):  # which marks it as whole
                    (folder / name).write((Location(made) / name).read())
        except EvaluationError as error:
            raise BrokenModel(f"{weights}: {error}") from None
    return _find(folder.url, None, _TOKENIZER)


def _restored(model: Model) -> Restored | None:
    """If it is a state dict or a distributed checkpoint."""
    place = Location.parse(model.source)
    if is_state_dict(place.name) and place.size() is not None:
        given = _everything(model.source)
    elif place.is_folder() and (names := state_files(model, sizes := place.files())):
        if names[0].endswith(".distcp") and METADATA not in names:
            raise BrokenModel(
                f"{place} lacks {METADATA}, so it is incomplete. Save or copy it again."
            )
        given = FolderSource.of(place, {name: sizes[name] for name in names})
    elif model.state_key is not None:
        raise InputError(f"{model.source} is no state dict. Remove 'state_key'.")
    else:
        return None
    if not (model.base or (place / "config.json").size()):
        raise InputError(
            f"{place} holds weights without their architecture. Name a model that has the same "
            "config with --base, or the model's 'base' key."
        )
    base = _find(model.base or model.source, None, ())
    if _read_config(base).get("quantization_config"):
        raise BrokenModel(f"{place}: its base is quantized. Name another with 'base'.")
    overrides = json.dumps(model.engine_options.get("hf_overrides") or {}, sort_keys=True)
    how = overrides, model.trust_remote_code, model.unused_weights
    return Restored(given, base, model.state_key, *how)


# A LoRA adapter.


def _adapter_config(model: Model, files: Files) -> dict[str, Any] | None:
    if isinstance(files, HubSource):
        is_adapter = _on_hub(files, "config.json") is None and _on_hub(files, _ADAPTER) is not None
    else:
        is_adapter = _ADAPTER in dict(files.sizes)
        if is_adapter and any(n.startswith(("model", "pytorch_model")) for n, _ in files.sizes):
            raise BrokenModel(f"{files} holds both a model and an adapter. Move one of them.")
    return _read_json(files, _ADAPTER) if is_adapter or model.base else None


def _base(model: Model, adapter: dict[str, Any]) -> Files:
    if model.base:
        return _find(model.base, None, _WEIGHTS)
    try:
        return _find(
            adapter.get("base_model_name_or_path") or "/-", adapter.get("revision"), _WEIGHTS
        )
    except HubUnavailable:
        raise
    except InputError:
        raise BrokenModel(
            f"{model.source} is an adapter on {adapter.get('base_model_name_or_path')!r}, which "
            "was not found. Name its base with the model's 'base' key."
        ) from None


# Folders, GGUF files and the hub.


def _find(source: str, revision: str | None, patterns: tuple[str, ...]) -> Files:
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
        if _matches(n, patterns + _SHARED) and not _matches(n, OF_TRAINERS)
    }
    further = (folder / _TEMPLATES).files() if patterns is _TOKENIZER else {}
    templates = {f"{_TEMPLATES}/{name}": size for name, size in further.items()}
    return FolderSource.of(folder, sizes | templates, templates=templates)


def _find_gguf(file: Location, revision: str | None) -> FolderSource:
    if revision:
        raise InputError(f"{file} is a file, which has no revisions. Remove 'revision'.")
    folder, sizes = file.parent, {}
    for name in parts_of(file.name):
        if (size := (folder / name).size()) is None:
            raise (InputError if file.size() is None else BrokenModel)(
                f"{folder / name}: no such file. A GGUF model is read from a disk or a bucket, "
                "with all its parts in one folder."
            )
        sizes[name] = size
    return FolderSource.of(folder, sizes, next(iter(sizes)))


def _gguf_config(source: FolderSource, name: str) -> dict[str, Any]:
    """As much of a config.json as the driver needs."""
    try:
        with io.BufferedReader((source.folder / name).open(), 2**22) as file:
            header = read_header(file)
    except ValueError as error:
        raise BrokenModel(f"{source}: {error}. Download or convert it again.") from None
    if (count := header.metadata.get("split.count") or 1) != len(source.sizes):
        raise BrokenModel(f"{source} is one of {count} parts. Keep the names that they came with.")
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
        raise HubUnavailable(
            f"{source} is not a folder or a cached model, and the hub is unreachable. Check the "
            "name, or run once with a network and without HF_HUB_OFFLINE."
        ) from None
    except (hub_errors.HfHubHTTPError, hub_errors.HFValidationError) as error:
        if getattr(getattr(error, "response", None), "status_code", None) in (408, 429):
            raise _unavailable(source, error) from None
        raise InputError(
            f"{source} is neither a folder nor a model that you can read on the hub. Check the "
            "name. For a private or gated model, set HF_TOKEN."
        ) from None
    return HubSource(repository, commit)


def _read_config(source: Files) -> dict[str, Any]:
    if isinstance(source, FolderSource) and source.file:
        return _gguf_config(source, source.file)
    return _read_json(source, "config.json")


def _read_json(source: Files, name: str) -> dict[str, Any]:
    try:
        file = source.folder / name if isinstance(source, FolderSource) else _on_hub(source, name)
        if file is None:
            raise FileNotFoundError(name)
        return dict(json.loads(file.read()))
    except InputError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise BrokenModel(
            f"{source} has no readable {name} ({summarize(error)}). Give a model as Transformers "
            "saves it."
        ) from None


def _on_hub(source: HubSource, name: str) -> Location | None:
    try:
        return Location.parse(
            huggingface_hub.hf_hub_download(source.repository, name, revision=source.fingerprint)
        )
    except hub_errors.GatedRepoError:
        raise InputError(f"{source} is gated. Accept its terms, and set HF_TOKEN.") from None
    except hub_errors.RemoteEntryNotFoundError:
        return None
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
        # Without an answer, a file is absent only if the hub has said so before, or is not asked.
        where = {"repo_id": source.repository, "revision": source.fingerprint}
        is_unknown = huggingface_hub.try_to_load_from_cache(filename=name, **where) is None
        if is_unknown and not huggingface_hub.is_offline_mode():
            raise _unavailable(f"{source}'s {name}", error) from None
        return None


def _unavailable(what: str, error: Exception) -> HubUnavailable:
    return HubUnavailable(
        f"The hub is busy or unreachable, and did not give {what} ({summarize(error)}). Run the "
        "job again later. With HF_TOKEN set, it allows more requests."
    )


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
