"""Finds the files that a name stands for, in a folder, a bucket or on the hub, and reads them."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ray_eval.core.errors import BrokenModel, HubUnavailable, InputError, summarize
from ray_eval.core.files import Location
from ray_eval.engines.gguf_header import parts_of
from ray_eval.models import file_names
from ray_eval.models.file_names import matches
from ray_eval.models.gguf_config import read_gguf_config
from ray_eval.models.sources import Files, FolderSource, HubSource
from ray_eval.spec.engine_options import is_gguf

_BUSY_STATUSES = (408, 429)


def find_files(source: str, patterns: tuple[str, ...], revision: str | None = None) -> Files:
    """Of a folder, this takes the config, the code, and the files that match `patterns`."""
    place = Location.parse(source)
    if is_gguf(place.name) and not place.is_folder():
        return _find_gguf(place, revision)
    if place.is_local and not Path(place.path).exists() and source[0] not in "./~":
        return _find_on_hub(source, revision)
    return _find_in_folder(place, patterns, revision)


def find_all_files(source: str) -> FolderSource:
    """Takes a file, or all in a folder, for when there is no telling which of them matter."""
    place = Location.parse(source)
    size = place.size()
    if size is not None:
        return FolderSource.of(place.parent, {place.name: size}, place.name)
    sizes = place.files(recursive=True)
    if not sizes:
        raise InputError(f"{place}: no such checkpoint. Give a file, or a folder of files.")
    return FolderSource.of(place, sizes)


def without_weights(files: Files) -> Files:
    """Returns a folder's config and tokenizer. Other sources cannot be taken apart."""
    if isinstance(files, HubSource) or files.is_gguf:
        return files
    return find_files(str(files), file_names.TOKENIZER)


def has_vocabulary(files: Files) -> bool:
    if isinstance(files, HubSource):
        return download(files, "tokenizer_config.json") is not None
    return files.is_gguf or any(matches(name, file_names.VOCABULARY) for name, _ in files.sizes)


def read_config(files: Files) -> dict[str, Any]:
    if isinstance(files, FolderSource) and files.file:
        return read_gguf_config(files)
    return read_json(files, "config.json")


def find_file(files: Files, name: str) -> Location | None:
    if isinstance(files, HubSource):
        return download(files, name)
    return files.folder / name if name in dict(files.sizes) else None


def read_json(files: Files, name: str) -> dict[str, Any]:
    try:
        file = files.folder / name if isinstance(files, FolderSource) else download(files, name)
        if file is None:
            raise FileNotFoundError(name)
        return dict(json.loads(file.read()))
    except InputError:  # which is a ValueError too
        raise
    except (OSError, ValueError, TypeError) as error:
        raise BrokenModel(
            f"{files} has no readable {name} ({summarize(error)}). Give a model as Transformers "
            "saves it."
        ) from None


def _find_in_folder(
    folder: Location, patterns: tuple[str, ...], revision: str | None
) -> FolderSource:
    if not folder.is_folder():
        raise InputError(
            f"{folder} is not a folder. Give the one with config.json, or a .gguf file."
        )
    if revision:
        raise InputError(f"{folder} is a folder, which has no revisions. Remove 'revision'.")
    wanted = patterns + file_names.CONFIG_AND_CODE
    files = folder.files()
    sizes = {
        name: size
        for name, size in files.items()
        if matches(name, wanted) and not matches(name, file_names.TRAINER_STATE)
    }
    if patterns == file_names.WEIGHTS and not sizes and any(map(is_gguf, files)):
        raise BrokenModel(f"{folder} holds GGUF files. Give one, or all as '{folder}/*.gguf'.")
    templates = {}
    if patterns == file_names.TOKENIZER:
        for name, size in (folder / file_names.CHAT_TEMPLATES).files().items():
            templates[f"{file_names.CHAT_TEMPLATES}/{name}"] = size
    return FolderSource.of(folder, sizes | templates, templates=templates)


# GGUF files.


def _find_gguf(file: Location, revision: str | None) -> FolderSource:
    if revision:
        raise InputError(f"{file} is a file, which has no revisions. Remove 'revision'.")
    names = parts_of(file.name)
    sizes = {}
    for name in names:
        size = (file.parent / name).size()
        if size is None:
            error = InputError if file.size() is None else BrokenModel
            raise error(
                f"{file.parent / name}: no such file. A GGUF model is read from a disk or a "
                "bucket, with all its parts in one folder."
            )
        sizes[name] = size
    return FolderSource.of(file.parent, sizes, names[0])


# The Hugging Face hub.


def _find_on_hub(source: str, revision: str | None) -> HubSource:
    repository, _, revision_in_name = source.partition("@")
    if revision_in_name and revision and revision_in_name != revision:
        raise InputError(f"{source} also has the revision {revision!r}. Give one of the two.")
    revision = revision_in_name or revision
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
        response = getattr(error, "response", None)
        if response is not None and response.status_code in _BUSY_STATUSES:
            raise _unavailable(source, error) from None
        raise InputError(
            f"{source} is neither a folder nor a model that you can read on the hub. Check the "
            "name. For a private or gated model, set HF_TOKEN."
        ) from None
    return HubSource(repository, commit)


def download(source: HubSource, name: str) -> Location | None:
    """Returns the file's place in the hub's cache, or None if the repository has no such file."""
    repository, commit = source.repository, source.fingerprint
    try:
        return Location.parse(huggingface_hub.hf_hub_download(repository, name, revision=commit))
    except hub_errors.GatedRepoError:
        raise InputError(f"{source} is gated. Accept its terms, and set HF_TOKEN.") from None
    except hub_errors.RemoteEntryNotFoundError:
        return None
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
        # Without an answer, a file is absent only if the hub has said so before, or is not asked.
        cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=commit)
        if cached is None and not huggingface_hub.is_offline_mode():
            raise _unavailable(f"{source}'s {name}", error) from None
        return None


def _unavailable(what: str, error: Exception) -> HubUnavailable:
    return HubUnavailable(
        f"The hub is busy or unreachable, and did not give {what} ({summarize(error)}). Run the "
        "job again later. With HF_TOKEN set, it allows more requests."
    )
