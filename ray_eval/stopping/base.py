"""The interface of a stopping rule. A new one is a subclass, in a module of this package."""

import functools
import importlib
import pkgutil
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

from ray_eval import stopping
from ray_eval.measures.base import Committed
from ray_eval.spec.job import Corpus, Job
from ray_eval.stats.estimation import Sample
from ray_eval.stats.intervals import Floats


@dataclass(frozen=True)
class Evidence:
    """What a rule may judge by, once a round's documents are scored."""

    rates: Floats
    """Each domain's sampling rate in this round."""
    losses: Sample
    shards: Committed
    """Every measure's sums of the drawn documents."""
    domains: list[str | None]
    """Their names, in the order of their numbers."""
    is_task: bool


@dataclass(frozen=True)
class Rule:
    """An evaluation is sampled in rounds until each of its rules is met.

    Without a rule, it wants every document at once. Instances are sent to other processes.
    """

    key: ClassVar[str]
    """The job's key that asks for it, for messages."""
    corpus_keys: ClassVar[tuple[str, ...]] = ()
    """The corpus's keys that it reads. They are left out of the corpus's fingerprint."""
    needs_reference: ClassVar[bool] = False
    """Whether it applies only to a gate's candidates."""

    @classmethod
    def asked_for(cls, job: Job, corpus: Corpus) -> Self | None:
        raise NotImplementedError

    @property
    def settings(self) -> dict[str, Any]:
        """All that decides where it stops, which goes into the result's id."""
        return {self.key: asdict(self)}

    @property
    def is_by_domain(self) -> bool:
        """Whether each domain needs a full first round of its own."""
        return False

    def next_rates(self, evidence: Evidence) -> Floats | None:
        """Returns the next round's sampling rates, or None if the rule is met."""
        raise NotImplementedError


def rules_for(job: Job, corpus: Corpus) -> tuple[Rule, ...]:
    rules = [kind.asked_for(job, corpus) for kind in _kinds()]
    return tuple(rule for rule in rules if rule)


@functools.cache
def _import_all() -> None:
    for module in pkgutil.iter_modules(stopping.__path__):
        importlib.import_module(f"{stopping.__name__}.{module.name}")


def _kinds() -> list[type[Rule]]:
    _import_all()
    return sorted(Rule.__subclasses__(), key=lambda kind: kind.__name__)
