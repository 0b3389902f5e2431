"""Which files a folder or a glob stands for, on a disk or in a bucket."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from ray_eval.core.errors import InputError, suggest
from ray_eval.core.files import Location
from ray_eval.corpus.pieces import Suffixes
from ray_eval.spec.job import HUB_SCHEME

_CLUTTER = re.compile(r"(^|/)(\.|__pycache__/|__MACOSX/|(_SUCCESS|Thumbs\.db|desktop\.ini)$)")
_BACKUP = re.compile(r"(.*/)?(?:#(.*)#|(.*?)(?:\.~\d+~|~|\.(?:bak|backup|old|orig|tmp)))", re.I)
_ABOUT_RECORDS = re.compile(
    r"(^|/)((README|LICEN[CS]E)(\.(md|rst|txt))?|dataset_infos?\.json|(_common)?_metadata)$"
    r"|\.(md5|sha\d+)$",
    re.IGNORECASE,
)


def list_folder(location: Location, split: str | None) -> tuple[Location, dict[str, int]]:
    """The folder at which names begin, and the files' sizes by name, in order."""
    folder, pattern = location, "**"
    while not folder.is_folder() and re.search(r"[*?\[]", folder.url):
        folder = folder.parent
        pattern = location.url[len(folder.url) :].lstrip("/")
    is_deep = "/" in pattern or "**" in pattern
    every = folder.files(recursive=is_deep)
    if folder == location and "dataset_dict.json" in every:
        splits = _saved(folder / "dataset_dict.json", "splits")
        if (chosen := split or (splits[0] if len(splits) == 1 else "")) not in splits:
            raise InputError(
                f"{folder} holds several splits. Give --split. {suggest(chosen, splits)}"
            )
        return list_folder(folder / chosen, None)
    if every and split:
        raise InputError(f"{location} has no splits. Remove --split, and name the files.")
    if folder == location and "state.json" in every and any(n.endswith(".arrow") for n in every):
        return folder, _saved_by_datasets(folder, every)

    matches = re.compile(glob_translate(pattern)).match
    sizes = {
        name: size for name, size in every.items() if matches(name) and not _CLUTTER.search(name)
    }
    for name in _broken_links(folder, is_deep) if folder.is_local else ():
        if matches(name) and not _CLUTTER.search(name):
            raise InputError(f"{folder / name} is a link to nothing. Fetch its file, or remove it.")
    if not sizes:
        raise InputError(f"{location}: no such corpus file. {_cure(location)}")
    sizes = {name: size for name, size in sizes.items() if _original_of(name) not in sizes}
    return folder, _each_once(folder, sizes) if folder.is_local else sizes


def without_notes(names: list[str]) -> list[str]:
    """A README beside records or ids is about them. Among text files, it is one more."""
    data = [name for name in names if not _ABOUT_RECORDS.search(name)]
    return data if any(Suffixes.of(name).is_of_data for name in data) else names


def _original_of(name: str) -> str | None:
    """If it is named as an editor or a person names a backup."""
    return "".join(found.groups("")) if (found := _BACKUP.fullmatch(name)) else None


def _each_once(folder: Location, sizes: dict[str, int]) -> dict[str, int]:
    """A file that links lead to goes by its own name, or else by the first of theirs."""
    root = Path(folder.path).resolve()
    targets = {name: (root / name).resolve() for name in sizes}
    chosen: dict[Path, str] = {}
    for name in sorted(sizes, key=lambda name: targets[name] != root / name):
        chosen.setdefault(targets[name], name)
    return {name: size for name, size in sizes.items() if chosen[targets[name]] == name}


def _broken_links(folder: Location, is_deep: bool) -> Iterator[str]:
    """pyarrow lists a folder as if these were not there."""
    paths = sorted(Path(folder.path).glob("**/*" if is_deep else "*"))
    return (str(path.relative_to(folder.path)) for path in paths if not path.exists())


def _saved_by_datasets(folder: Location, sizes: dict[str, int]) -> dict[str, int]:
    """The files that its state names, since `map` leaves other Arrow files beside them."""
    names = [file["filename"] for file in _saved(folder / "state.json", "_data_files")]
    for name in names:
        if name not in sizes:
            raise InputError(f"{folder / name} is missing. Copy or save the data set again.")
    return {name: sizes[name] for name in names}


def _saved(file: Location, key: str) -> list[Any]:
    try:
        return list(json.loads(file.read())[key])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is not as `datasets` saves it. Save it again.") from None


def _cure(location: Location) -> str:
    beside = location.parent.files() if location.parent.is_folder() else {}
    if (cure := suggest(location.name, beside)).startswith("Did"):
        return cure
    return f"Check the path. A data set on the hub is written {HUB_SCHEME}OWNER/NAME."
