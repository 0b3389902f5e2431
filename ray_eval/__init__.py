"""Measure how well language models predict text.

The names in `__all__` are the whole public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ray_eval.core.versions import VERSION

if TYPE_CHECKING:
    from ray_eval.analysis.compare_names import compare
    from ray_eval.analysis.tables import open
    from ray_eval.core.errors import EvaluationError, InputError
    from ray_eval.pipeline.overlap import overlap
    from ray_eval.pipeline.run import gate, run
    from ray_eval.spec.job import Corpus, Gate, Job, Limits, Model, Protocol, Watch
    from ray_eval.training.evaluator import Evaluator
    from ray_eval.training.texts import score

__version__ = VERSION
__all__ = [
    "Corpus",
    "EvaluationError",
    "Evaluator",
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
    "score",
]

# Imported on first use, so that reading results or asking for help loads neither Ray nor torch.
_HOMES = {
    "Corpus": "spec.job",
    "EvaluationError": "core.errors",
    "Evaluator": "training.evaluator",
    "Gate": "spec.job",
    "InputError": "core.errors",
    "Job": "spec.job",
    "Limits": "spec.job",
    "Model": "spec.job",
    "Protocol": "spec.job",
    "Watch": "spec.job",
    "compare": "analysis.compare_names",
    "gate": "pipeline.run",
    "open": "analysis.tables",
    "overlap": "pipeline.overlap",
    "run": "pipeline.run",
    "score": "training.texts",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'ray_eval' has no attribute {name!r}")
    return getattr(import_module(f"ray_eval.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
