"""Tells what kind of checkpoint a model is and describes it, without loading its weights."""

import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ray_eval.core.errors import BrokenModel, EvaluationError, HubUnavailable, InputError
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import digest
from ray_eval.corpus.tokenizer import CharacterTable
from ray_eval.models import factories, file_names, own_config
from ray_eval.models.adapters import Adapter, read_shapes
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.checkpoint import LIMIT, Checkpoint
from ray_eval.models.file_names import ADAPTER_CONFIG, METADATA, TOKENIZER, WEIGHTS
from ray_eval.models.locating import (
    download,
    find_all_files,
    find_files,
    has_vocabulary,
    read_config,
    read_json,
    without_weights,
)
from ray_eval.models.sources import (
    Converted,
    Files,
    FolderSource,
    HubSource,
    Merged,
    NoSource,
    Restored,
    Source,
)
from ray_eval.spec.job import Model, name_of

_NESTED_KEYS = ("text_config", "quantization_config", "rope_parameters", "rope_scaling")
_CONVERTING = threading.Lock()  # a conversion may take all the memory there is

Outlines = Callable[[str], Location]
"""Gives the folder that keeps a converted checkpoint's config and tokenizer, by its fingerprint."""


class _Parts(NamedTuple):
    """A checkpoint as it is saved, before the job overrides its config or tokenizer."""

    weights: Source
    outline: Files
    tokenizer: Files
    config: dict[str, Any]


def find_checkpoint(model: Model, cache: CheckpointCache, outlines: Outlines) -> Checkpoint:
    """This runs no code of the user's but a factory, or a convert command new to this store."""
    if model.factory:
        return _from_factory(model, cache)
    if model.convert:
        parts = _converted(model, cache, outlines)
    else:
        parts = _state_dict(model) or _model_or_adapter(model)
    config = _overridden_config(model, parts)
    return Checkpoint(
        name=name_of(model),
        given=model,
        fingerprint=parts.weights.fingerprint,
        weights=parts.weights,
        tokenizer=_tokenizer(model, parts.tokenizer),
        outline=parts.outline,
        config=config,
        trained_length=parts.config.get(LIMIT),
    )


def find_tokenizer(source: str) -> Files:
    return _checked_tokenizer(source, find_files(source, TOKENIZER))


def _tokenizer(model: Model, saved: Files | None) -> Files:
    if model.tokenizer:
        return find_tokenizer(model.tokenizer)
    return _checked_tokenizer(name_of(model), saved)


def _checked_tokenizer(name: str, files: Files | None) -> Files:
    if files is None:
        cure = "Have its factory return (module, characters)"
    elif isinstance(files, FolderSource) and not has_vocabulary(files):
        cure = "Save one there"  # Transformers would make an empty one, and say nothing
    else:
        return files
    raise BrokenModel(
        f"{name} holds no tokenizer. {cure}, or name one with the model's 'tokenizer' key."
    )


def _overridden_config(model: Model, parts: _Parts) -> dict[str, Any]:
    overrides = model.engine_options.get("hf_overrides") or {}
    if not isinstance(overrides, dict):
        raise InputError(
            f"{parts.weights}: hf_overrides must hold keys of config.json with values."
        )
    config: dict[str, Any] = parts.config | overrides
    for key in _NESTED_KEYS:
        if not isinstance(config.get(key) or {}, dict):
            raise BrokenModel(
                f"{parts.weights}: {key} in config.json must hold keys with values. Fix it."
            )
    text_config: dict[str, Any] = config.get("text_config") or {}
    return config | text_config


def _tokenizer_on_base(beside_weights: Files | None, base: Files) -> Files:
    if beside_weights and has_vocabulary(beside_weights):
        return beside_weights
    return without_weights(base)


def _config_of_base(base: Files, name: str) -> dict[str, Any]:
    config = read_config(base)
    if config.get("quantization_config"):
        raise BrokenModel(f"{name}: its base is quantized. Name another with 'base'.")
    return config


# Transformers' format or GGUF, or a LoRA adapter on such a model.


def _model_or_adapter(model: Model) -> _Parts:
    files = find_files(model.source, WEIGHTS, model.revision)
    outline = without_weights(files)
    adapter = read_json(files, ADAPTER_CONFIG) if _is_adapter(files) or model.base else None
    if not adapter:
        return _Parts(files, outline, outline, read_config(files))
    base = _base_of_adapter(model, adapter)
    config = _config_of_base(base, model.source)
    merged = _merged(model, files, Adapter(adapter, read_shapes(files)), base, config)
    if merged.resized_to:
        _text_part(config)["vocab_size"] = merged.resized_to
    return _Parts(merged, without_weights(base), _tokenizer_on_base(outline, base), config)


def _merged(
    model: Model, files: Files, adapter: Adapter, base: Files, config: dict[str, Any]
) -> Merged:
    text = _text_part(config)
    of_base = text.get("vocab_size") or 0
    vocabulary = adapter.vocabulary(of_base)
    # A config leaves this out where it is the architecture's default.
    may_be_tied = any(part.get("tie_word_embeddings", True) for part in (config, text))
    return Merged(
        given=files,
        base=base,
        trust_remote_code=model.trust_remote_code,
        unused_weights=model.unused_weights,
        resized_to=vocabulary if vocabulary != of_base else None,
        depends_on_tying=may_be_tied and adapter.depends_on_tying(vocabulary),
    )


def _text_part(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def _is_adapter(files: Files) -> bool:
    if isinstance(files, HubSource):
        if download(files, "config.json") is None:
            return download(files, ADAPTER_CONFIG) is not None
        # Some trainers upload the base's config with an adapter.
        indexes = [f"{name}.index.json" for name in file_names.WHOLE_WEIGHTS]
        weights = (download(files, name) for name in [*indexes, *file_names.WHOLE_WEIGHTS])
        try:
            return download(files, ADAPTER_CONFIG) is not None and not any(weights)
        except HubUnavailable:  # A mirror may give no clear answer about a file that is absent.
            return False
    names = [name for name, _ in files.sizes]
    if ADAPTER_CONFIG not in names:
        return False
    if any(name.startswith(("model", "pytorch_model")) for name in names):
        raise BrokenModel(f"{files} holds both a model and an adapter. Move one of them.")
    return True


def _base_of_adapter(model: Model, adapter: dict[str, Any]) -> Files:
    if model.base:
        return find_files(model.base, WEIGHTS)
    base = adapter.get("base_model_name_or_path")
    not_found = BrokenModel(
        f"{model.source} is an adapter on {base!r}, which was not found. Name its base with the "
        "model's 'base' key."
    )
    if not base:
        raise not_found
    try:
        return find_files(base, WEIGHTS, adapter.get("revision"))
    except HubUnavailable:
        raise
    except InputError:
        raise not_found from None


# A state dict or a distributed checkpoint.


def _state_dict(model: Model) -> _Parts | None:
    """Returns None for a model of any other kind."""
    place = Location.parse(model.source)
    files = _find_state_files(model, place)
    if files is None:
        if model.state_key is not None:
            raise InputError(f"{model.source} is no state dict. Remove 'state_key'.")
        return None
    if not (model.base or (place / "config.json").size()):
        raise InputError(
            f"{place} holds weights without their architecture. Name a model that has the same "
            "config with --base, or the model's 'base' key."
        )
    base = find_files(model.base or model.source, patterns=())
    outline = own_config.find_outline(files)
    own = read_config(outline) if outline else None
    if own and own.get("quantization_config"):
        raise BrokenModel(
            f"{files} is quantized, so it cannot be put into a base. Give its folder without "
            "'base', and name a tokenizer with the model's 'tokenizer' key if it has none."
        )

    architecture = base
    overrides: Any = model.engine_options.get("hf_overrides") or {}
    has_own_config = own is not None and own_config.differ(own, read_config(base))
    if outline and own and has_own_config:
        has_code = any(name.endswith(".py") for name, _ in outline.sizes if "model" in name)
        if "auto_map" in own and not has_code:  # Only the base has the model's code.
            overrides = own_config.changes(read_config(base), own) | overrides
        else:
            architecture = outline
    restored = Restored(
        given=files,
        base=architecture,
        has_own_config=has_own_config,
        key=model.state_key,
        overrides=json.dumps(overrides, sort_keys=True),
        trust_remote_code=model.trust_remote_code,
        unused_weights=model.unused_weights,
    )
    beside = outline or (None if files.file else files)
    tokenizer = _tokenizer_on_base(without_weights(beside) if beside else None, base)
    config = own or _config_of_base(base, str(place))
    return _Parts(restored, without_weights(architecture), tokenizer, config)


def _find_state_files(model: Model, place: Location) -> FolderSource | None:
    if file_names.is_state_dict(place.name) and place.size() is not None:
        return find_all_files(model.source)
    sizes = place.files() if place.is_folder() else {}
    names = file_names.state_files(model, sizes)
    if not names and model.base and "latest" in sizes and ADAPTER_CONFIG not in sizes:
        raise InputError(
            f"{place} holds DeepSpeed's checkpoints, and is not one. Name one of its folders, or "
            f"all as '{place}/global_step*'."
        )
    if not names:
        return None
    if file_names.lacks_metadata(names):
        raise BrokenModel(f"{place} lacks {METADATA}, so it is incomplete. Save or copy it again.")
    return FolderSource.of(place, {name: sizes[name] for name in names})


# A trainer's own format, with a command that converts it.


def _converted(model: Model, cache: CheckpointCache, outlines: Outlines) -> _Parts:
    assert model.convert
    files = find_all_files(model.source)
    code = Path(model.code or ".").absolute()
    scripts = cache.scripts.of_command(model.convert, code)
    scripts += cache.scripts.inputs_of(model.convert, code, Path(model.source))
    contents = [checksum for _, checksum in scripts]
    fingerprint = digest(["converted", files.fingerprint, model.convert, contents])
    weights = Converted(files, model.convert, str(code), fingerprint, scripts)

    folder = outlines(fingerprint)
    if cache.occasion or (folder / "config.json").size() is None:
        _save_outline(weights, folder, cache)
    outline = find_files(folder.url, TOKENIZER)
    return _Parts(weights, outline, outline, read_json(outline, "config.json"))


def _save_outline(weights: Converted, folder: Location, cache: CheckpointCache) -> None:
    """Keeps the config and tokenizer in the store, so that a later run need not convert again."""
    wanted = (*TOKENIZER, *file_names.CONFIG_AND_CODE, f"{file_names.CHAT_TEMPLATES}/*")
    try:
        with _CONVERTING, cache.hold(weights) as (path, _):
            converted = Location(path)
            names = [n for n in converted.files(recursive=True) if file_names.matches(n, wanted)]
            folder.delete()
            # The config goes last, and so marks the outline as whole.
            for name in sorted(names, key=lambda name: name == "config.json"):
                (folder / name).write((converted / name).read())
    except EvaluationError as error:
        raise BrokenModel(f"{weights}: {error}") from None


# A user's own module.


def _from_factory(model: Model, cache: CheckpointCache) -> Checkpoint:
    files = find_all_files(model.source) if model.source else NoSource(name_of(model))
    own = factories.describe(model, files, cache)
    tokenizer: CharacterTable | Files
    if own.characters and not model.tokenizer:
        tokenizer = CharacterTable(own.characters)
    else:
        tokenizer = _tokenizer(model, None)
    config = {
        "vocab_size": own.vocabulary,
        "hidden_size": own.vocabulary,  # its logits stand in for hidden states
        LIMIT: model.context_limit,
    }
    return Checkpoint(
        name=name_of(model),
        given=model,
        fingerprint=factories.fingerprint_of(own, files),
        weights=files,
        tokenizer=tokenizer,
        outline=files,
        config=config,
        own=own,
    )
