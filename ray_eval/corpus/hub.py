"""Finds and downloads the files of a data set on the Hugging Face hub.

The rules for configs and splits are those of the `datasets` library, which is not called because
it cannot just list files. Its builder refuses a data set that has a loading script or splits in
two formats, works offline only for data that it has converted itself, and sends a download count
to another host.
"""

import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub
import yaml
from fsspec.utils import glob_translate
from huggingface_hub import errors

from ray_eval.core.errors import InputError, suggest, summarize
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import remembered
from ray_eval.corpus.pieces import FileName
from ray_eval.spec.job import HUB_SCHEME, Corpus

_URL = re.compile(rf"{HUB_SCHEME}([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?")
_NOT_DATA = re.compile(r"(.*/)?(README\.md|config\.json|dataset_(infos?|dict)\.json|\..*)")
_BROKEN_CARD = "The card of {} is broken. Name its files instead."

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SPLIT_IN_SHARD_NAME = r"data/(.+)-\d{5}-of-\d{5}[^/]*"
_SPLIT_IN_FOLDER_NAME = r"(^|[-._ \d/])({})([-._ \d][^/]*)?/"
_SPLIT_IN_FILE_NAME = r"(^|[-._ \d/])({})[-._ \d][^/]*$"


class HubFile(NamedTuple):
    size: int
    checksum: str


Files = dict[str, HubFile]
"""Files by their paths in the repository."""


@dataclass(frozen=True)
class Listing:
    name: str
    root: Location
    """The repository at one commit."""
    files: Files


def find(corpus: Corpus) -> Listing:
    """Lists the files that a corpus's path, or its config and split, stand for."""
    url = _URL.fullmatch(str(corpus.source).rstrip("/"))
    if not url:
        raise InputError(f"Write a data set on the hub as {HUB_SCHEME}OWNER/NAME.")
    name, revision, path = url.groups()
    if revision and corpus.revision and revision != corpus.revision:
        raise InputError(f"{corpus.source} also has the revision {corpus.revision!r}. Give one.")
    if path and (corpus.config or corpus.split):
        raise InputError(f"{corpus.source} names files. Give those, or a config and split.")

    with _explaining_errors(name):
        commit = huggingface_hub.resolve_revision(
            name,
            repo_type="dataset",
            revision=revision or corpus.revision,
            local_files_only=huggingface_hub.is_offline_mode(),
        ).resolved
        repository = _Repository(name, commit)
        if path:
            label = path
            files = repository.glob(path) or repository.glob(f"{path}/**")
        else:
            label, files = _find_split(repository, corpus)
    if not files:
        raise InputError(f"{name} has no file for {label}. Check the name on the hub.")
    return Listing(f"{name}/{label}", Location(f"{HUB_SCHEME}{name}@{commit}"), files)


def download(file: Location) -> Location:
    """Returns where a file can be opened. One on the hub is downloaded, once for each node."""
    url = _URL.fullmatch(file.url)
    if not url:
        return file
    name, commit, path = url.groups()
    with _explaining_errors(name):
        return Location.parse(_Repository(name, commit).download(path))


@dataclass(frozen=True)
class _Repository:
    name: str
    commit: str

    def download(self, path: str) -> str:
        return huggingface_hub.hf_hub_download(
            self.name, path, repo_type="dataset", revision=self.commit
        )

    def glob(self, pattern: str) -> Files:
        pattern = pattern.removeprefix("./")
        before_wildcard = re.split(r"[*?\[]", pattern)[0]
        folder = before_wildcard.rpartition("/")[0]
        is_recursive = "**" in pattern or "/" in pattern[len(folder) + 1 :]
        fetch = functools.partial(self._fetch_tree, folder, is_recursive)
        tree = _cached([self.name, self.commit, folder, is_recursive], fetch)
        glob = re.compile(glob_translate(pattern))
        return {
            path: HubFile(*tree[path])
            for path in sorted(tree)
            if glob.match(path) and not _NOT_DATA.fullmatch(path)
        }

    def configs(self) -> dict[str, dict[str, Any]]:
        """Returns the configs that the card declares, by name."""
        configs = _cached([self.name, self.commit], self._fetch_configs)
        return {str(config.get("config_name")): config for config in configs}

    def choose(self, key: str, asked: str | None, default: str, present: list[str]) -> str:
        """Returns the config or split that was asked for, else the only one, else the default."""
        chosen = asked or (present[0] if len(present) == 1 else default)
        if chosen not in present:
            fault = f"has no {key} {asked!r}" if asked else f"needs a {key}"
            raise InputError(f"{self.name} {fault}. {suggest(asked or '', present)}")
        return chosen

    def _fetch_configs(self) -> str:
        try:
            card = huggingface_hub.metadata_load(self.download("README.md")) or {}
        except errors.RemoteEntryNotFoundError:
            card = {}
        return json.dumps(card.get("configs") or [], default=str)

    def _fetch_tree(self, folder: str, is_recursive: bool) -> str:
        entries = huggingface_hub.list_repo_tree(
            self.name, folder, recursive=is_recursive, revision=self.commit, repo_type="dataset"
        )
        try:
            files = [entry for entry in entries if isinstance(entry, huggingface_hub.RepoFile)]
        except errors.RemoteEntryNotFoundError:
            files = []
        return json.dumps({file.path: (file.size, file.blob_id) for file in files})


def _cached(key: object, fetch: Callable[[], str]) -> Any:
    # Offline, even `--rescore` has nothing but the cache to go by.
    is_offline = huggingface_hub.is_offline_mode()
    return json.loads(remembered("hub", key, fetch, form=r"[\[{].*", always=is_offline))


def _find_split(repository: _Repository, corpus: Corpus) -> tuple[str, Files]:
    """Returns a label for the chosen config and split, and their files."""
    configs = repository.configs() or {"default": {}}
    default = next((name for name, config in configs.items() if config.get("default")), "default")
    config_name = repository.choose("config", corpus.config, default, list(configs))
    config = configs[config_name]
    folder = f"{PurePosixPath('/', str(config.get('data_dir') or ''))}/".lstrip("/")

    if config.get("data_files"):
        patterns = _splits_in_card(config["data_files"], repository)
        split = repository.choose("split", corpus.split, "test", list(patterns))
        files: Files = {}
        for pattern in patterns[split]:
            files |= repository.glob(folder + pattern)
    else:
        in_folder = repository.glob(f"{folder}**")
        paths = _splits_by_name([path.removeprefix(folder) for path in in_folder], repository)
        split = repository.choose("split", corpus.split, "test", list(paths))
        files = {folder + path: in_folder[folder + path] for path in _in_one_format(paths[split])}
    label = split if config_name == "default" else f"{config_name}/{split}"
    return label, files


def _splits_in_card(data_files: Any, repository: _Repository) -> dict[str, list[str]]:
    """Returns the globs of each split."""

    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    if isinstance(as_list(data_files)[0], str):
        return {"train": as_list(data_files)}
    try:
        return {str(entry["split"]): as_list(entry["path"]) for entry in data_files}
    except (KeyError, TypeError):
        raise InputError(_BROKEN_CARD.format(repository.name)) from None


def _splits_by_name(paths: list[str], repository: _Repository) -> dict[str, list[str]]:
    """Returns the paths of each split: by the names of shards, else of folders, else of files."""
    data = [path for path in paths if FileName.parse(path).holds_records]
    if not data:
        data = [path for path in paths if FileName.parse(path).extension == ".txt"]
    if not data:
        raise InputError(
            f"{repository.name} has no files in a format that is read, and a loading script is "
            f"never run. Name its files, as in {HUB_SCHEME}{repository.name}/FOLDER/*."
        )

    splits: dict[str, list[str]] = {}
    for path in data:
        shard = re.fullmatch(_SPLIT_IN_SHARD_NAME, path)
        if shard:
            splits.setdefault(shard[1], []).append(path)
    for pattern in _SPLIT_IN_FOLDER_NAME, _SPLIT_IN_FILE_NAME:
        if splits:
            break
        for split, words in _SPLIT_WORDS.items():
            matching = [path for path in data if re.search(pattern.format(words), path)]
            if matching:
                splits[split] = matching
    return splits or {"train": data}


def _in_one_format(paths: list[str]) -> list[str]:
    """Keeps the commonest format, or Parquet in a tie, since many data sets hold a split twice."""
    formats = {path: FileName.parse(path).format for path in paths}
    counts = Counter(formats.values())
    chosen = max(counts, key=lambda name: (counts[name], name == "parquet", name))
    return [path for path in paths if formats[path] == chosen]


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no such revision. Check its name.") from None
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{name} is neither a path nor a data set that you can read on the hub. Check the "
            "name. For a private one, set HF_TOKEN."
        ) from None
    except (
        errors.RevisionResolutionError,
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
        errors.HfHubHTTPError,
    ) as error:
        raise InputError(
            f"The data set {name} is not cached, and the hub does not give it "
            f"({summarize(error)}). Run once where the hub answers, without HF_HUB_OFFLINE, or "
            "name a copy of its files."
        ) from None
    except yaml.YAMLError:
        raise InputError(_BROKEN_CARD.format(name)) from None
