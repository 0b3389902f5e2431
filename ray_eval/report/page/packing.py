"""The data that the page's scripts work on, compressed. scripts/store.js unpacks it.

Every result has its row. Its tables and its documents' losses follow while there is room.
"""

import base64
import gzip
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
from pydantic_core import to_json

from ray_eval.report.blocks import one_line
from ray_eval.report.page.parts import key_of, short
from ray_eval.report.page.selection import Selection
from ray_eval.report.warnings import doubts_about
from ray_eval.stats.answers import questions_of
from ray_eval.stats.withholding import is_withheld
from ray_eval.store.files import StoreError
from ray_eval.store.records import Result
from ray_eval.store.store import Row, Store, is_sample, is_task
from ray_eval.store.views import cut_of, marks_of

ROOM = 14_500_000
"""For the whole page, in bytes."""
_SHARE_FOR_TABLES = 0.4
_AT_ONCE = 32

_RECORD = """evaluation_id model_source revision tokenizer tokenizer_revision corpus_source
corpus_fingerprint text_field id_field domain_field corpus_options max_documents protocol context
stride max_windows join prefix_token shots questions_truncated engine dtype quantization
engine_options trust_remote_code versions hardware tokens bytes share_scored precision
precision_per_domain seed ppl_corpus_low ppl_corpus_high created_at""".split()  # noqa: SIM905
_ESTIMATES = [
    name + end
    for name in ("bpb", "ppl", "acc", "acc_norm", "answer_share", "answer_bpb")
    for end in ("", "_low", "_high")
]
_SCORES = ["documents", "tokens", "questions", "chance", *_ESTIMATES]
_OTHERS = """model corpus series step tags word_ppl tokenizer_fingerprint full_context_share
withdrawn has_tokens is_earlier_text""".split()  # noqa: SIM905
_ANSWERS = "acc", "acc_norm", "answer_share"

Parts = dict[str, str]


def packed(selection: Selection, first: Iterable[str], room: int) -> Parts:
    """The results with the ids in `first` get their share of the room before the others."""
    store, wanted = selection.store, _by_importance(selection, first)
    index = _index(selection)
    # The names of outlines are yet to come, and take less than this.
    room -= len(_pack(index)) + 20 * len(wanted)
    parts = _fill(wanted, lambda row: _tables(row, store), int(room * _SHARE_FOR_TABLES), store)
    room -= _size(parts)

    # Single precision is exact to 7 digits of each span's loss, and takes half the room.
    spans = sum(row["documents"] + row["bytes"] // 4096 for row in wanted)
    floats = np.dtype("<f8" if 20 * spans < room else "<f4")
    losses = _Losses(store, floats)
    parts |= _fill(wanted, losses.parts_of, room, store)
    index["results"]["outline"] = [
        losses.outline_of[key] if f"losses/{key}" in parts else None
        for key in index["results"]["evaluation_id"]
    ]
    return parts | {"index": _pack(index | {"float_bytes": floats.itemsize})}


def _by_importance(selection: Selection, first: Iterable[str]) -> list[Row]:
    """Then each board's leaders and each series' newest step in turn, and last the oldest."""
    leaders = [
        [row["evaluation_id"] for row in board.contenders] for board in selection.every_board
    ]
    in_turn = itertools.zip_longest(*leaders, selection.newest["evaluation_id"].reverse())
    ids = [*first, *itertools.chain.from_iterable(in_turn), *reversed(selection.by_id)]
    return [selection.by_id[key] for key in dict.fromkeys(ids) if key in selection.by_id]


def _fill(results: list[Row], parts_of: Callable[[Row], Parts], room: int, store: Store) -> Parts:
    """Stops after a batch of which nothing fits."""

    def attempt(result: Row) -> Parts:
        try:
            return parts_of(result)
        except StoreError as error:
            warnings.warn(str(error), stacklevel=1)
            return {}

    parts: Parts = {}
    for start in range(0, len(results), _AT_ONCE):
        before = room
        for own in store.each(attempt, results[start : start + _AT_ONCE]):
            new = {name: part for name, part in own.items() if name not in parts}
            if _size(new) <= room:
                parts |= new
                room -= _size(new)
        if room == before:
            break
    return parts


def _index(selection: Selection) -> dict[str, Any]:
    """The ranked results in their order, and then those that newer ones have replaced."""
    ranked = {_key(row): row for board in selection.every_board for row in board.rows}
    rows = ranked | {
        key: row for row in selection.results[::-1] if (key := _key(row)) not in ranked
    }
    regressed = selection.changes.filter("is_regression").select("evaluation_id", "model")
    flagged = set(regressed.rows())
    described = [
        {name: row.get(name) for name in (*_RECORD, *_SCORES, *_OTHERS, "board", "rank", "is_tied")}
        | {
            "key": key,
            "cut": cut_of(row),
            "marks": ", ".join(filter(None, [marks_of(row), "replaced" * (key not in ranked)])),
            "doubts": list(doubts_about(Result.from_row(row))),
            "bytes_per_token": row["bytes"] / row["tokens"],
            "is_withheld": is_withheld(row),
            "has_regressed": (row["evaluation_id"], row["model"]) in flagged,
        }
        for key, row in rows.items()
    ]
    boards = {
        board.rows[0]["board"]: {
            "title": short(board.title),
            "runner_up": _key(board.contenders[:2][-1]),
        }
        for board in selection.every_board
    }
    names = described[0] if described else ["evaluation_id"]
    results = {name: [_plain(row[name]) for row in described] for name in names}
    return {"results": results, "boards": boards, "record": _RECORD, "answers": _ANSWERS}


def _key(row: Row) -> str:
    return key_of(row["evaluation_id"], row["model"], row["corpus"])


def _tables(result: Row, store: Store) -> Parts:
    key = result["evaluation_id"]
    domains = store.read_table("task_domains" if is_task(result) else "domains", key)
    grams = [r for r in store.rows("baselines", key) if r["baseline"].endswith("gram")]
    tables = {
        "domains": _columns(domains.select("domain", *(n for n in _SCORES if n in domains))),
        "baselines": {name: [row[name] for row in grams] for name in ("baseline", "ppl", "bpb")},
    }
    return {f"tables/{key}": _pack(tables)}


class _Losses:
    """Results that cut one text alike share an outline: all but the losses themselves."""

    def __init__(self, store: Store, floats: np.dtype[Any]) -> None:
        self._store, self._floats = store, floats
        self._outlines: dict[str, str] = {}
        self.outline_of: dict[str, str] = {}

    def parts_of(self, result: Row) -> Parts:
        key = result["evaluation_id"]
        spans = self._store.read_table("spans", key, ["document", "span", "tokens", "bytes", "nll"])
        numbers, spans = [spans["nll"]], spans.drop("nll")
        questions = (
            questions_of(self._store.read_table("choices", key)) if is_task(result) else None
        )
        if questions is not None:
            listed = spans.select("document").unique(maintain_order=True)
            questions = listed.join(questions, "document", "left", maintain_order="left")
            numbers += [questions[name] for name in _ANSWERS]

        # A sample's weights are its own.
        alike = result["corpus_fingerprint"], result["tokens_left_out"], is_sample(result) and key
        name = hashlib.sha256(repr(alike).encode() + spans.to_numpy().tobytes()).hexdigest()[:12]
        if name not in self._outlines:
            documents = _columns(self._documents(result, questions))
            self._outlines[name] = _pack({"spans": _columns(spans), "documents": documents})
        self.outline_of[key] = name
        losses = _compressed(np.concatenate(numbers).astype(self._floats).tobytes())
        return {f"outline/{name}": self._outlines[name], f"losses/{key}": losses}

    def _documents(self, result: Row, questions: pl.DataFrame | None) -> pl.DataFrame:
        key, names = (
            result["evaluation_id"],
            ["document", "document_id", "domain", "tokens_left_out"],
        )
        documents = self._store.read_table("documents", key, names)
        if is_sample(result):
            weights = self._store.read_table("samples", key, ["document", "weight"])
            documents = documents.join(weights, "document", "left", maintain_order="left")
        if questions is not None:
            documents = documents.with_columns(questions["answer"].str.head(120))
        return documents


def _columns(table: pl.DataFrame) -> dict[str, list[Any]]:
    return {
        column.name: list(map(_plain, column)) if column.dtype == pl.String else column.to_list()
        for column in table
    }


def _plain(value: Any) -> Any:
    """No character of a name may steer the text around it."""
    if isinstance(value, list):
        return list(map(_plain, value))
    return one_line(value) if isinstance(value, str) else value


def _pack(value: Mapping[str, Any]) -> str:
    return _compressed(to_json(value, inf_nan_mode="null"))


def _compressed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 6, mtime=0)).decode()


def _size(parts: Parts) -> int:
    return sum(len(name) + len(part) + len('"":"",') for name, part in parts.items())
