"""Keeps the members of each suite, as the last job that named it gave them."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from ray_eval.core.fingerprints import digest
from ray_eval.store.records import Member
from ray_eval.store.scanning import naming_damage, scan
from ray_eval.store.store import Store

_TABLE = "suite_members"


@dataclass(frozen=True)
class ResolvedSuite:
    name: str
    members: tuple[Member, ...]

    @property
    def is_of_tasks(self) -> bool:
        return self.members[0].measure != "bpb"


def write_suites(store: Store, suites: Iterable[ResolvedSuite]) -> None:
    for suite in suites:
        rows = Member.to_frame(suite.members).with_columns(suite=pl.lit(suite.name))
        store.write_table(_TABLE, digest(suite.name)[:16], [rows])


def stored_suites(store: Store) -> list[ResolvedSuite]:
    with naming_damage(store):
        rows = scan(store, _TABLE).sort("suite", maintain_order=True).collect()
    return [
        ResolvedSuite(own["suite"][0], tuple(Member.from_frame(own)))
        for own in rows.partition_by("suite")
    ]
