"""Notes the files that tasks' code reads, so that a change to one is rendered again."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums

_OF_LIBRARIES = Path(os.__file__).parent, Path(__file__).parents[3]  # Python's, and this package


class Sources:
    """A task's folder may hold checkpoints and the store too, so not all of it counts."""

    def __init__(self) -> None:
        self._opened: set[str] = set()
        sys.addaudithook(self._note)

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        before = set(self._opened)
        yield
        self._opened = before

    def checksums(self, folders: set[Path]) -> dict[str, str]:
        """Covers what was read in these folders, and modules that are no library's."""
        opened = set(map(Path, self._opened))
        names = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values())
        modules = {Path(name) for name in list(names) if isinstance(name, str)}
        files = {file for file in opened | modules if _lies_in(file, folders)}
        files |= {file for file in modules if not _is_of_library(file)}
        paths = sorted(str(file) for file in files if file.is_file())
        return dict(zip(paths, checksums(map(Location.parse, paths)), strict=True))

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if not isinstance(path, int) and flags & os.O_ACCMODE == os.O_RDONLY:
                self._opened.add(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100


def _lies_in(file: Path, folders: set[Path]) -> bool:
    """Passes over caches and environments, which a project's folder may hold."""
    for folder in file.parents:
        if folder in folders:
            return True
        if folder.name.startswith((".", "__")) or folder.name == "site-packages":
            return False
    return False


def _is_of_library(file: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(is_installed) or any(map(file.is_relative_to, _OF_LIBRARIES))
