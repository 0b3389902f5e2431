"""Data sets on the Hugging Face hub, laid out as the `datasets` library expects them."""

import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import huggingface_hub
import yaml
from fsspec.utils import glob_translate
from huggingface_hub import errors

from ray_eval.core.errors import InputError, suggest, summarize
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import remembered
from ray_eval.corpus.pieces import Suffixes
from ray_eval.spec.job import HUB_SCHEME, Corpus

_URL = re.compile(rf"{HUB_SCHEME}([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*))?")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_BROKEN_CARD = "The card of {} is broken. Name its files instead."
_NOT_DATA = re.compile(r"(.*/)?(README\.md|config\.json|dataset_(infos?|dict)\.json|\..*)")


@dataclass(frozen=True)
class Listing:
    name: str
    root: Location
    """At one commit."""
    files: dict[str, tuple[int, str]]
    """The size and the checksum of each, by its path."""


def find(corpus: Corpus) -> Listing:
    if not (found := _URL.fullmatch(str(corpus.source).rstrip("/"))):
        raise InputError(f"Write a data set on the hub as {HUB_SCHEME}OWNER/NAME.")
    name, named, path = found.groups()
    if named and corpus.revision and named != corpus.revision:
        raise InputError(f"{corpus.source} also has the revision {corpus.revision!r}. Give one.")
    if path and (corpus.config or corpus.split):
        raise InputError(f"{corpus.source} names files. Give those, or a config and split.")
    with _reaching(name):
        commit = huggingface_hub.resolve_revision(
            name,
            repo_type="dataset",
            revision=named or corpus.revision,
            local_files_only=huggingface_hub.is_offline_mode(),
        ).resolved
        repository = _Repository(name, commit)
        if path:
            choice, files = path, repository.matching(path) or repository.matching(f"{path}/**")
        else:
            choice, files = _split(repository, corpus)
    if not files:
        raise InputError(f"{name} has no file for {choice}. Check the name on the hub.")
    return Listing(f"{name}/{choice}", Location(f"{HUB_SCHEME}{name}@{commit}"), files)


def fetched(file: Location) -> Location:
    """Where the file can be opened. One on the hub is downloaded, once a node."""
    if not (found := _URL.fullmatch(file.url)):
        return file
    name, commit, path = found.groups()
    with _reaching(name):
        return Location.parse(_Repository(name, commit).download(path))


@dataclass(frozen=True)
class _Repository:
    name: str
    commit: str

    def download(self, path: str) -> str:
        return huggingface_hub.hf_hub_download(
            self.name, path, repo_type="dataset", revision=self.commit
        )

    def matching(self, pattern: str) -> dict[str, tuple[int, str]]:
        pattern = pattern.removeprefix("./")
        folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        is_deep = "**" in pattern or "/" in pattern[len(folder) + 1 :]
        ask = functools.partial(self._tree, folder, is_deep)
        tree = _remembered([self.name, self.commit, folder, is_deep], ask)
        matches = re.compile(glob_translate(pattern)).match
        chosen = (path for path in sorted(tree) if matches(path) and not _NOT_DATA.fullmatch(path))
        return {path: tuple(tree[path]) for path in chosen}

    def configs(self) -> list[dict[str, Any]]:
        def ask() -> str:
            try:
                card = huggingface_hub.metadata_load(self.download("README.md")) or {}
            except errors.RemoteEntryNotFoundError:
                card = {}
            return json.dumps(card.get("configs") or [], default=str)

        return list(_remembered([self.name, self.commit], ask))

    def _tree(self, folder: str, is_deep: bool) -> str:
        entries = huggingface_hub.list_repo_tree(
            self.name, folder, recursive=is_deep, revision=self.commit, repo_type="dataset"
        )
        try:
            files = [entry for entry in entries if isinstance(entry, huggingface_hub.RepoFile)]
        except errors.RemoteEntryNotFoundError:
            files = []
        return json.dumps({file.path: (file.size, file.blob_id) for file in files})


def _remembered(key: object, ask: Callable[[], str]) -> Any:
    """Offline, even a rescoring has nothing else to go by."""
    return json.loads(remembered("hub", key, ask, always=huggingface_hub.is_offline_mode()))


def _split(repository: _Repository, corpus: Corpus) -> tuple[str, dict[str, tuple[int, str]]]:
    configs = {str(c.get("config_name")): c for c in repository.configs()} or {"default": {}}
    usual = next((name for name, config in configs.items() if config.get("default")), "default")
    name = _choose(corpus.config, usual, list(configs), "config", repository)
    folder = f"{PurePosixPath('/', str(configs[name].get('data_dir') or ''))}/".lstrip("/")
    if declared := configs[name].get("data_files"):
        try:
            splits = _declared_splits(declared)
        except (KeyError, TypeError):
            raise InputError(_BROKEN_CARD.format(repository.name)) from None
        split = _choose(corpus.split, "test", list(splits), "split", repository)
        found = (repository.matching(folder + pattern) for pattern in splits[split])
        files = {path: facts for some in found for path, facts in some.items()}
    else:
        every = repository.matching(f"{folder}**")
        splits = _named_splits([path.removeprefix(folder) for path in every], repository)
        split = _choose(corpus.split, "test", list(splits), "split", repository)
        files = _in_one_format({folder + path: every[folder + path] for path in splits[split]})
    return split if name == "default" else f"{name}/{split}", files


def _in_one_format(files: dict[str, tuple[int, str]]) -> dict[str, tuple[int, str]]:
    """Many data sets hold a split in two. As in `datasets`, the commonest wins, then Parquet."""
    kinds = {path: kind for path in files if (kind := Suffixes.of(path).format)}
    counts = Counter(kinds.values())
    chosen = max(counts, key=lambda kind: (counts[kind], kind == "parquet", kind), default=None)
    return {path: facts for path, facts in files.items() if kinds.get(path, chosen) == chosen}


def _declared_splits(data_files: Any) -> dict[str, list[str]]:
    def listed(given: Any) -> list[Any]:
        return given if isinstance(given, list) else [given]

    if isinstance(listed(data_files)[0], str):
        return {"train": listed(data_files)}
    return {str(entry["split"]): listed(entry["path"]) for entry in data_files}


def _named_splits(paths: list[str], repository: _Repository) -> dict[str, list[str]]:
    """Without a card to say so: by shards' names, else by folders' names, else by files' names."""
    records = [path for path in paths if Suffixes.of(path).is_of_records]
    if not (data := records or [path for path in paths if Suffixes.of(path).kind == ".txt"]):
        raise InputError(
            f"{repository.name} has no files in a format that is read, and a loading script is "
            f"never run. Name its files, as in {HUB_SCHEME}{repository.name}/FOLDER/*."
        )
    sharded: dict[str, list[str]] = {}
    for path in data:
        if found := re.fullmatch(r"data/(.+)-\d{5}-of-\d{5}[^/]*", path):
            sharded.setdefault(found[1], []).append(path)
    if sharded:
        return sharded
    for shape in r"(^|[-._ \d/])({})([-._ \d][^/]*)?/", r"(^|[-._ \d/])({})[-._ \d][^/]*$":
        splits = {
            split: [path for path in data if re.search(shape.format(words), path)]
            for split, words in _SPLIT_WORDS.items()
        }
        if any(splits.values()):
            return {split: own for split, own in splits.items() if own}
    return {"train": data}


def _choose(
    asked: str | None, usual: str, present: list[str], key: str, repository: _Repository
) -> str:
    if (chosen := asked or (present[0] if len(present) == 1 else usual)) in present:
        return chosen
    fault = f"has no {key} {asked!r}" if asked else f"needs a {key}"
    raise InputError(f"{repository.name} {fault}. {suggest(asked or '', present)}")


@contextmanager
def _reaching(name: str) -> Iterator[None]:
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
