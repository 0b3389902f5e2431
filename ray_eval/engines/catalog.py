"""Finds the engines that `spec.engine_options.CATALOG` lists, and loads them."""

import functools
import importlib
import platform
from collections.abc import Callable

from ray_eval.core.versions import VERSION, Versions, installed_version
from ray_eval.engines.base import Engine, EngineSpec
from ray_eval.engines.declaration import Declaration
from ray_eval.spec.engine_options import CATALOG

_SHARED_LIBRARIES = ("ray", "torch", "transformers", "tokenizers")
_version = functools.cache(installed_version)


def named(name: str) -> Declaration:
    declared: Declaration = importlib.import_module(CATALOG[name]).DECLARATION
    return declared


def of_result(name: str) -> Declaration:
    """A stored result may come from an engine that is not in the catalogue."""
    return named(name) if name in CATALOG else Declaration()


def engines() -> list[Declaration]:
    """Returns them in the order in which `auto` tries them."""
    return [named(name) for name in CATALOG]


def declaration(spec: EngineSpec) -> Declaration:
    return named(spec.engine)


def import_engine(spec: EngineSpec) -> Callable[[EngineSpec], Engine]:
    return declaration(spec).import_engine(spec)


def load_engine(spec: EngineSpec) -> Engine:
    return import_engine(spec)(spec)


def installed() -> dict[str, Versions]:
    """Returns the versions of the libraries behind each engine that is installed here."""
    shared = {"ray-eval": VERSION, "python": platform.python_version()}
    shared |= _versions({name: (name,) for name in _SHARED_LIBRARIES})
    found = {}
    for engine in engines():
        own = _versions(dict(engine.libraries))
        if own.keys() == engine.libraries.keys():
            found[engine.name] = shared | own
    return found


def _versions(libraries: dict[str, tuple[str, ...]]) -> Versions:
    """Leaves out the libraries that are not installed."""
    versions = {name: _version(*distributions) for name, distributions in libraries.items()}
    return {name: version for name, version in versions.items() if version}
