"""Lists the files that a folder or a glob stands for, on a disk or in a bucket."""

import json
import re
from pathlib import Path
from typing import Any

from fsspec.utils import glob_translate

from ray_eval.core.errors import InputError, suggest
from ray_eval.core.files import Location
from ray_eval.corpus.pieces import FileName
from ray_eval.spec.job import HUB_SCHEME

Sizes = dict[str, int]
"""The sizes of files, by their paths in a folder."""

_CLUTTER = re.compile(r"(^|/)(\.|__pycache__/|__MACOSX/|(_SUCCESS|Thumbs\.db|desktop\.ini)$)")
_BACKUP = re.compile(r"(.*/)?(?:#(.*)#|(.*?)(?:\.~\d+~|~|\.(?:bak|backup|old|orig|tmp)))", re.I)
_NOTES = re.compile(
    r"(^|/)((README|LICEN[CS]E)(\.(md|rst|txt))?|dataset_infos?\.json|(_common)?_metadata)$"
    r"|\.(md5|sha\d+)$",
    re.IGNORECASE,
)


def list_folder(location: Location, split: str | None) -> tuple[Location, Sizes]:
    """Returns the folder at which the paths begin, and the files in order."""
    folder, pattern = _split_glob(location)
    is_recursive = "/" in pattern or "**" in pattern
    files = folder.files(recursive=is_recursive)
    is_glob = folder != location

    if not is_glob and "dataset_dict.json" in files:
        return list_folder(folder / _saved_split(folder, split), None)
    if files and split:
        raise InputError(f"{location} has no splits. Remove --split, and name the files.")
    if not is_glob and "state.json" in files and any(name.endswith(".arrow") for name in files):
        return folder, _saved_files(folder, files)

    glob = re.compile(glob_translate(pattern))

    def is_wanted(name: str) -> bool:
        return bool(glob.match(name)) and not _CLUTTER.search(name)

    if folder.is_local:
        for name in _broken_links(folder, is_recursive):
            if is_wanted(name):
                raise InputError(
                    f"{folder / name} is a link to nothing. Fetch its file, or remove it."
                )
    files = {name: size for name, size in files.items() if is_wanted(name)}
    if not files:
        raise InputError(f"{location}: no such corpus file. {_cure(location)}")
    files = {name: size for name, size in files.items() if _original_of(name) not in files}
    if folder.is_local:
        files = _without_repeated_links(folder, files)
    return folder, files


def without_notes(names: list[str]) -> list[str]:
    """Leaves out a README beside records or ids. Among text files, it is one more document."""
    data = [name for name in names if not _NOTES.search(name)]
    if all(FileName.parse(name).format == "text" for name in data):
        return names
    return data


def _split_glob(location: Location) -> tuple[Location, str]:
    """Returns the deepest folder without a wildcard, and the pattern within it."""
    folder = location
    pattern = "**"
    while not folder.is_folder() and re.search(r"[*?\[]", folder.url):
        folder = folder.parent
        pattern = location.url[len(folder.url) :].lstrip("/")
    return folder, pattern


def _original_of(name: str) -> str | None:
    """Returns the name of the file that this one backs up, if it is named as a backup."""
    match = _BACKUP.fullmatch(name)
    return "".join(match.groups("")) if match else None


def _without_repeated_links(folder: Location, files: Sizes) -> Sizes:
    """Keeps a file that links lead to once: by its own name, or else by the first link's."""
    root = Path(folder.path).resolve()
    targets = {name: (root / name).resolve() for name in files}
    links_last = sorted(files, key=lambda name: targets[name] != root / name)
    kept: dict[Path, str] = {}
    for name in links_last:
        kept.setdefault(targets[name], name)
    return {name: size for name, size in files.items() if kept[targets[name]] == name}


def _broken_links(folder: Location, is_recursive: bool) -> list[str]:
    """Finds the links to nothing, which pyarrow leaves out of a listing in silence."""
    paths = sorted(Path(folder.path).glob("**/*" if is_recursive else "*"))
    return [str(path.relative_to(folder.path)) for path in paths if not path.exists()]


def _saved_split(folder: Location, split: str | None) -> str:
    """Chooses a split of a data set that `datasets` has saved."""
    splits = _saved_list(folder / "dataset_dict.json", "splits")
    if not split and len(splits) == 1:
        split = splits[0]
    if not split or split not in splits:
        raise InputError(
            f"{folder} holds several splits. Give --split. {suggest(split or '', splits)}"
        )
    return split


def _saved_files(folder: Location, files: Sizes) -> Sizes:
    """Returns the files that a saved split names, since `map` leaves other Arrow files there."""
    names = [file["filename"] for file in _saved_list(folder / "state.json", "_data_files")]
    for name in names:
        if name not in files:
            raise InputError(f"{folder / name} is missing. Copy or save the data set again.")
    return {name: files[name] for name in names}


def _saved_list(file: Location, key: str) -> list[Any]:
    try:
        return list(json.loads(file.read())[key])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is not as `datasets` saves it. Save it again.") from None


def _cure(location: Location) -> str:
    neighbours = location.parent.files() if location.parent.is_folder() else {}
    suggestion = suggest(location.name, neighbours)
    if suggestion.startswith("Did"):
        return suggestion
    return f"Check the path. A data set on the hub is written {HUB_SCHEME}OWNER/NAME."
