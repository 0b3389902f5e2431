"""Keeps the members of each suite, as the last job that named it gave them."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from ray_eval.core.fingerprints import digest
from ray_eval.store import layout
from ray_eval.store.records import Member
from ray_eval.store.scanning import naming_damage, scan
from ray_eval.store.store import Store

_TABLE = "suite_members"


@dataclass(frozen=True)
class ResolvedSuite:
    name: str
    members: tuple[Member, ...]
    other_texts: frozenset[tuple[str, str]] = frozenset()
    """The names and fingerprints of corpora that may stand for its members too."""

    @property
    def texts(self) -> set[tuple[str, str]]:
        return {(one.corpus, one.corpus_fingerprint) for one in self.members} | self.other_texts

    @property
    def is_of_tasks(self) -> bool:
        return self.members[0].measure != "bpb"

    @property
    def is_above_chance(self) -> bool:
        """Is false for a group of lm-eval, whose score is the plain mean of the accuracies."""
        return self.members[0].measure not in self.members[0].averaged


def write_suites(store: Store, suites: Iterable[ResolvedSuite]) -> None:
    for suite in suites:
        rows = Member.to_frame(suite.members).with_columns(suite=pl.lit(suite.name))
        store.write_table(_TABLE, _key(suite.name), [rows])


def delete_suite(store: Store, name: str) -> None:
    store.delete(layout.table(_TABLE, _key(name)))


def stored_suites(store: Store) -> list[ResolvedSuite]:
    with naming_damage(store):
        rows = scan(store, _TABLE).sort("suite", maintain_order=True).collect()
    return [
        ResolvedSuite(own["suite"][0], tuple(Member.from_frame(own)))
        for own in rows.partition_by("suite")
    ]


def _key(name: str) -> str:
    return digest(name)[:16]
