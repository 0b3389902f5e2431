"""A user's function that makes a model, in a form that any process can call."""

import ast
import hashlib
import importlib
import importlib.util
import pickle
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class Factory:
    name: str
    """`module:function`, unless it is pickled."""
    import_path: tuple[str, ...]
    pickled: bytes | None = None

    def code(self) -> str:
        """A hash of its module, and of all beside that which it imports. Nothing is run."""
        if self.pickled:
            return hashlib.sha256(self.pickled).hexdigest()
        local = [file for files in self._local_modules().values() for file in files]
        contents = (file.read_bytes() for file in local or _installed(self._package))
        return hashlib.sha256(b"\0".join([self.name.encode(), *contents])).hexdigest()

    def function(self) -> Callable[..., Any]:
        """To be called while it is `importable`."""
        module, _, name = self.name.partition(":")
        found: Callable[..., Any] = (
            pickle.loads(self.pickled)
            if self.pickled
            else getattr(importlib.import_module(module), name)
        )
        return found

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Its modules are imported as they are now. The process's own come back afterwards."""
        local = {} if self.pickled else self._local_modules()

        def set_aside() -> dict[str, Any]:
            names = [name for name in sys.modules if name.partition(".")[0] in local]
            return {name: sys.modules.pop(name) for name in names}

        modules, path = set_aside(), sys.path.copy()
        sys.path[:] = [*path, *self.import_path] if self.pickled else [*self.import_path, *path]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder := _SourceFinder(local))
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
        """The files of each top-level module or package in its folder that it reaches."""
        found: dict[str, list[Path]] = {}
        wanted = [self._package]
        while wanted:
            if (name := wanted.pop()) not in found:
                found[name] = _files(Path(self.import_path[0], name))
                wanted += [other for file in found[name] for other in _imports(file)]
        return {name: files for name, files in sorted(found.items()) if files}


@dataclass(eq=False)
class _SourceFinder:
    """Python would run cached bytecode after an edit that keeps a file's size and its second."""

    packages: Container[str]

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self.packages:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _SourceLoader(name, spec.loader.path)
        return spec


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def _files(module: Path) -> list[Path]:
    file = module.with_suffix(".py")
    return sorted(module.glob("**/*.py")) + ([file] if file.exists() else [])


def _installed(package: str) -> list[Path]:
    if not (spec := importlib.util.find_spec(package)):
        raise ModuleNotFoundError(f"No module named {package!r}")
    folders = spec.submodule_search_locations or [str(spec.origin)]
    return [file for folder in folders for file in _files(Path(folder))]


def _imports(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


@dataclass(frozen=True)
class OwnModel:
    """What a factory made when the job began. A worker checks that it gets the same."""

    factory: Factory
    code: str
    weights: str
    """A hash of its tensors, its plain numbers and its outline."""
    weight_bytes: int
    vocabulary: int
    characters: dict[str, int] | None
    behaviour: str
    """A hash of some of its logits, which stands for code that has no file."""
