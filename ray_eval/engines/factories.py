"""Describes a user's function that makes a model, so that any process can call it."""

import ast
import hashlib
import importlib
import importlib.util
import os
import pickle
import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class Factory:
    name: str
    """Is `module:function`, unless the function is pickled."""
    import_path: tuple[str, ...]
    pickled: bytes | None = None
    hashed: tuple[tuple[str, str], ...] = ()
    """Has the real path and the SHA-256 of each module that a result's id covers."""

    def code(self) -> str:
        """Hashes its module and the neighbouring modules that it imports. Nothing is run."""
        if self.pickled:
            return hashlib.sha256(self.pickled).hexdigest()
        contents = [file.read_bytes() for file in self.files()]
        return hashlib.sha256(b"\0".join([self.name.encode(), *contents])).hexdigest()

    def files(self) -> list[Path]:
        local = [file for files in self._local_modules().values() for file in files]
        return local or _installed(self._package)

    def function(self) -> Any:
        """Loads the function. Call this inside `importable`."""
        if self.pickled:
            return pickle.loads(self.pickled)
        module, _, name = self.name.partition(":")
        return getattr(importlib.import_module(module), name)

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Imports its modules afresh inside the block, and then restores the process's own."""
        local = {} if self.pickled else self._local_modules()
        checksums = dict(self.hashed)

        def set_aside() -> dict[str, Any]:
            packages = local.keys() | _packages_imported_from(checksums)
            names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
            return {name: sys.modules.pop(name) for name in names}

        modules = set_aside()
        path = sys.path.copy()
        sys.path[:] = [*path, *self.import_path] if self.pickled else [*self.import_path, *path]
        finder = _SourceFinder(local, checksums)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            set_aside()
            sys.modules.update(modules)
            sys.path[:] = path

    @property
    def _package(self) -> str:
        return self.name.partition(":")[0].partition(".")[0]

    def _local_modules(self) -> dict[str, list[Path]]:
        """Lists the files of each top-level module in its folder that it imports, or is."""
        found: dict[str, list[Path]] = {}
        wanted = [self._package]
        while wanted:
            name = wanted.pop()
            if name not in found:
                found[name] = _files(Path(self.import_path[0], name))
                for file in found[name]:
                    wanted += _imports(file)
        return {name: files for name, files in sorted(found.items()) if files}


@dataclass(eq=False)
class _SourceFinder:
    """Ignores cached bytecode, which outlives an edit that keeps a file's size and second."""

    packages: Container[str]
    checksums: dict[str, str]

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            checksum = self.checksums.get(os.path.realpath(spec.loader.path))
            if checksum or name.partition(".")[0] in self.packages:
                spec.loader = _SourceLoader(name, spec.loader.path, checksum)
        return spec


class _SourceLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, checksum: str | None) -> None:
        super().__init__(name, path)
        self._checksum = checksum

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        if self._checksum not in (None, hashlib.sha256(source).hexdigest()):
            raise ValueError(
                f"{self.path} is not as it was on the driver when the job began. Give every node "
                "the same code, and run the job again."
            )
        return self.source_to_code(source, self.path)


def _packages_imported_from(files: Container[str]) -> set[str]:
    """Leaves out a package with compiled parts, which a process cannot import twice."""
    packages = set()
    fixed = {"__main__", "__mp_main__", "ray_eval"}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module must stay unread
        if not isinstance(file, str):
            continue
        if file.endswith(tuple(EXTENSION_SUFFIXES)):
            fixed.add(name.partition(".")[0])
        elif os.path.realpath(file) in files:
            packages.add(name.partition(".")[0])
    return packages - fixed


def _files(module: Path) -> list[Path]:
    files = sorted(module.glob("**/*.py"))
    if module.with_suffix(".py").exists():
        files.append(module.with_suffix(".py"))
    return files


def _installed(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    if not spec:
        raise ModuleNotFoundError(f"No module named {package!r}")
    files = []
    for folder in spec.submodule_search_locations or [str(spec.origin)]:
        files += _files(Path(folder))
    return files


def _imports(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


@dataclass(frozen=True)
class OwnModel:
    """Describes what a factory made when the job began. A worker checks that it gets the same."""

    factory: Factory
    code: str
    weights: str
    """Is a hash of its tensors, its numeric attributes and its structure."""
    weight_bytes: int
    vocabulary: int
    characters: dict[str, int] | None
    scripts: tuple[str, ...] = ()
    """Has the checksums of the other files that its code leads to, as the driver sees them."""
