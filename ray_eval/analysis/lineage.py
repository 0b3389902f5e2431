"""Which stored results a result is compared with. See docs/fleets.md."""

from collections.abc import Iterator

import polars as pl

from ray_eval.store.store import Row
from ray_eval.store.views import CUT, fullest

_ALIKE = ("corpus_fingerprint", *CUT)
_NAMES = ("evaluation_id", "model", "series", "step", "corpus")
_SCORED_BY = ("revision", "dtype", "engine")
_FIGURES = ("nll", "bpb", "acc", "bytes", "bytes_lost", "tokens_left_out", "withdrawn")
_OF_SAMPLES = ("tokens", "share_scored", "seed", "sample_of")


class Lineage:
    def __init__(self, stored: pl.DataFrame, tonight: list[Row]) -> None:
        self._order = {row["model"]: number for number, row in enumerate(tonight)}
        self._tonight = {(row["model"], _whole_id(row)) for row in tonight}
        self._by_name: dict[tuple[object, ...], list[Row]] = {}
        self._by_series: dict[tuple[object, ...], dict[str, list[Row]]] = {}
        wanted = *_NAMES, *_ALIKE, *_SCORED_BY, "listed_at", *_FIGURES, *_OF_SAMPLES
        sound = stored.filter(pl.col("withdrawn").is_null()).select(wanted)
        for row in sound.iter_rows(named=True):  # even one that a fuller result stands in for
            self._by_name[row["evaluation_id"], *_text_of(row)] = [row]
        for row in fullest(sound).iter_rows(named=True):
            self._by_series.setdefault(_series_of(row), {}).setdefault(row["model"], []).append(row)
            self._by_name.setdefault((row["model"], *_text_of(row)), []).append(row)

    def named(self, name: str, like: Row) -> Row | None:
        """Of the weights that the name stands for now, the result scored most like `like`."""
        rows = self._by_name.get((name, *_text_of(like)), [])
        current = (row for row in reversed(rows) if row["revision"] == rows[-1]["revision"])
        return max(
            current, key=lambda row: [row[n] == like[n] for n in ("dtype", "engine")], default=None
        )

    def replaced(self, result: Row) -> list[Row]:
        """What its name stood for before, and stands for no more."""
        own = self._by_series.get(_series_of(result), {}).get(result["model"], [])
        older = (row for row in own if row["listed_at"] < result["listed_at"])
        return [row for row in older if (row["model"], _whole_id(row)) not in self._tonight]

    def earlier(self, result: Row) -> list[Row]:
        """The nearest comes last."""
        place = self._place(result)
        before = (row for row in self._others(result) if self._place(row) < place)
        return sorted(before, key=self._place) + self.replaced(result)

    def is_newest(self, result: Row) -> bool:
        return all(self._place(row) <= self._place(result) for row in self._others(result))

    def _others(self, result: Row) -> Iterator[Row]:
        """The weights that each other name in its series stands for now."""
        for *_, row in self._by_series.get(_series_of(result), {}).values():
            if row["model"] != result["model"]:
                yield row

    def _place(self, row: Row) -> tuple[int, float]:
        """Without steps the job gives the order, after the models that have left it."""
        if row["step"] is not None:
            return row["step"], 0
        if row["model"] in self._order:
            return 1, self._order[row["model"]]
        return 0, row["listed_at"].timestamp()


def doubts_about_series(results: list[Row]) -> Iterator[str]:
    """Where names seem to have been misread, so that too much or too little is compared."""
    by_step: dict[tuple[str, int], set[str]] = {}
    by_folder: dict[str, dict[str, set[int]]] = {}
    for row in (row for row in results if row["series"] and row["step"] is not None):
        by_step.setdefault((row["series"], row["step"]), set()).add(row["model"])
        if "*" in row["series"]:
            before = row["series"].partition("*")[0]
            by_folder.setdefault(before, {}).setdefault(row["series"], set()).add(row["step"])
    crowded = {series: names for (series, _), names in by_step.items() if len(names) > 1}
    for series, names in crowded.items():
        yield (
            f"{' and '.join(sorted(names)[:2])} have the same step in the series {series}. If "
            "they belong to two runs, give each its own entry and 'series'."
        )
    stepped = {series for series, _ in by_step}
    for row in (row for row in results if row["step"] is None and row["series"] in stepped):
        yield f"{row['model']} has no step in the series {row['series']}. Give it a 'step'."
    for before, steps in by_folder.items():
        are_lone = len(steps) > 2 and all(len(own) == 1 for own in steps.values())
        if are_lone and len(set().union(*steps.values())) > 1:
            yield (
                f"The checkpoints {before}… are not compared with each other, since their names "
                "differ in more than the step. If they are one run, give them a 'series'."
            )


def _whole_id(row: Row) -> str:
    return str(row["sample_of"] or row["evaluation_id"])


def _text_of(row: Row) -> tuple[object, ...]:
    return tuple(row[name] for name in _ALIKE)


def _series_of(row: Row) -> tuple[object, ...]:
    # One without a step, such as checkpoint-final, has no place among those that have one.
    return row["series"] or row["model"], row["step"] is None, row["dtype"], *_text_of(row)
