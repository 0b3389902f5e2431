"""Tells whether a name still stands for the weights that a gate judged."""

import posixpath
from collections.abc import Iterable, Mapping

import polars as pl

from ray_eval.analysis.tables import Tables
from ray_eval.models.cache_types import without_cache_type
from ray_eval.store.records import Comparison, Result

_USE = ["model", "evaluation_id"]


class NewestWeights:
    def __init__(self, tables: Tables, index: pl.DataFrame, results: Mapping[str, Result]) -> None:
        runs = tables.runs.select("run_id", time="started_at")
        outcomes = tables.outcomes.join(runs, "run_id").collect()
        listed = index.select(*_USE, "revision", time="listed_at")
        # An earlier release's outcomes have no revision. A failure leaves no result, and nor does a
        # server that only generates.
        in_runs = outcomes.select(*_USE, "time").join(listed.drop("time"), _USE)
        noted = outcomes.drop_nulls("revision")
        uses = pl.concat(one.select(listed.columns) for one in (in_runs, noted, listed))
        last_uses = uses.sort("time").drop("time").unique(keep="last", maintain_order=True)
        self._revisions = dict(noted.sort("time").select("evaluation_id", "revision").rows())
        self._revisions |= {key: result.revision for key, result in results.items()}
        self._sources = {
            (name, key): source for name, key, source in index.select(*_USE, "model_source").rows()
        }
        self._newest = {
            alias: revision
            for name, key, revision in last_uses.rows()
            for alias in self._aliases(name, key)
        }

    def replaced(self, comparisons: Iterable[Comparison]) -> set[str]:
        """Returns the names that now stand for none of these weights. Two sides may share one."""
        uses = [
            (name, alias, self._revisions[key])
            for key, name in sides_of(comparisons)
            if key in self._revisions
            for alias in self._aliases(name, key)
        ]
        standing = {alias for _, alias, revision in uses if self._newest.get(alias) == revision}
        return {name for name, alias, _ in uses if alias not in standing}

    def _aliases(self, name: str, key: str) -> set[str]:
        """A file is the same with any cache, and however its path is spelled."""
        source = self._sources.get((name, key), "")
        name = without_cache_type(name)
        is_path = source.endswith("/" + posixpath.normpath(name).lstrip("./"))
        return {name, source} if is_path else {name}


def sides_of(comparisons: Iterable[Comparison]) -> set[tuple[str, str]]:
    """Returns the id and the name of each candidate and each reference."""
    return {
        side
        for one in comparisons
        for side in ((one.evaluation_id, one.candidate), (one.reference_id, one.reference))
    }
