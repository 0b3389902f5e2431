"""Measure how well language models predict text.

The names in `__all__` are the whole public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray_eval.comparing import compare
    from ray_eval.errors import EvaluationError, InputError
    from ray_eval.job import Corpus, Gate, Job, Limits, Model, Protocol, Watch
    from ray_eval.overlaps.checking import overlap
    from ray_eval.pipeline import gate, run
    from ray_eval.store.reading import open

__version__ = "0.1.0"
__all__ = [
    "Corpus",
    "EvaluationError",
    "Gate",
    "InputError",
    "Job",
    "Limits",
    "Model",
    "Protocol",
    "Watch",
    "compare",
    "gate",
    "open",
    "overlap",
    "run",
]

# Imported on first use, so that reading results or asking for help loads neither Ray nor torch.
_HOMES = {
    "Corpus": "job",
    "EvaluationError": "errors",
    "Gate": "job",
    "InputError": "errors",
    "Job": "job",
    "Limits": "job",
    "Model": "job",
    "Protocol": "job",
    "Watch": "job",
    "compare": "comparing",
    "gate": "pipeline",
    "open": "store.reading",
    "overlap": "overlaps.checking",
    "run": "pipeline",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ray_eval' has no attribute {name!r}")
    return getattr(import_module(f"ray_eval.{_HOMES[name]}"), name)
