"""Compresses the data that the page's scripts work on. scripts/store.js unpacks it.

Every result has its row. Its tables, its documents' losses and the text of a task's questions
follow while there is room.
"""

import base64
import gzip
import hashlib
import shlex
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
from pydantic_core import to_json

from ray_eval.analysis.boards import Board, RankedResult
from ray_eval.analysis.recipes import has_seeds, recipes_in, seed_variances
from ray_eval.analysis.scores import Score
from ray_eval.analysis.texts import question_texts
from ray_eval.analysis.verdicts import what_moved
from ray_eval.core.groups import grouped
from ray_eval.corpus.segments import EMITTED_PARTS
from ray_eval.report.cells import key_of
from ray_eval.report.formats import listed, one_line, short
from ray_eval.report.labels import marks_of
from ray_eval.report.stored.failures import standing_failures
from ray_eval.report.stored.selection import Selection, interleaved
from ray_eval.report.warnings import doubts_about
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.store.columns import Row, intervals
from ray_eval.store.files import StoreError
from ray_eval.store.identity import STRIDE_COLUMNS, default_strides, reading_of, scorer_of
from ray_eval.store.questions import stored_questions
from ray_eval.store.records import Change, Metric, Result, ViewedResult
from ray_eval.store.store import Store

ROOM = 14_500_000  # for the whole page, in bytes
_SHARE_FOR_TABLES = 0.4
_BATCH = 32
_FIRST_WITH_HASHES = 3  # of the store's formats
_LONGEST_ANSWER = 120
_LONGEST_QUESTION = 240

# The settings that a result's own view lists.
_RECORD = """evaluation_id model_source revision tokenizer tokenizer_revision corpus_source
corpus_fingerprint text_field id_field domain_field corpus_options max_documents protocol context
stride max_windows join prefix_token shots questions_truncated engine dtype quantization
engine_options trust_remote_code versions hardware tokens bytes share_scored precision
precision_per_domain seed ppl_corpus_low ppl_corpus_high created_at""".split()  # noqa: SIM905
_SCORES = ["documents", "tokens", "questions", "chance"]
_SCORES += intervals("bpb ppl acc acc_norm answer_share answer_bpb")
_OTHERS = """model corpus series step recipe tags word_ppl tokenizer_fingerprint full_context_share
withdrawn has_tokens is_earlier_text board rank is_tied emitted_tokens""".split()  # noqa: SIM905
_ANSWERS = "acc", "acc_norm", "answer_share"
_OTHER_PARTS = [part.label for part in EMITTED_PARTS if not part.is_text]

Parts = dict[str, str]


def packed(selection: Selection, first: Iterable[str], room: int) -> Parts:
    """Packs the store into `room` bytes. The results with the ids in `first` are served first."""
    store = selection.store
    results = _by_importance(selection, first)
    index = _index(selection)
    room -= len(_pack(index)) + 20 * len(results)  # the names of outlines are added below
    parts = _fill(results, lambda one: _tables(one, store), int(room * _SHARE_FOR_TABLES), store)
    room -= _size(parts)

    # Single precision is exact to 7 digits of each span's loss, and takes half the room.
    spans = sum(result.documents + result.bytes // 4096 for result in results)
    floats = np.dtype("<f8" if 20 * spans < room else "<f4")
    losses = _Losses(store, floats, _pairing_columns(results))
    of_losses = _fill(results, losses.parts_of, room, store)
    room -= _size(of_losses)
    parts |= of_losses
    tasks = [one for one in results if one.is_task and f"losses/{one.evaluation_id}" in parts]
    texts = grouped(tasks, lambda result: result.corpus_fingerprint)
    fullest = [max(own, key=lambda result: result.documents) for own in texts]
    parts |= _fill(fullest, lambda one: _questions(one, store), room, store)
    index["results"]["outline"] = [
        losses.outline_of[key] if f"losses/{key}" in parts else None
        for key in index["results"]["evaluation_id"]
    ]
    return parts | {"index": _pack(index | {"float_bytes": floats.itemsize})}


def _by_importance(selection: Selection, first: Iterable[str]) -> list[Result]:
    """Orders `first`, then each board's leaders and the newest steps in turn, then the rest."""
    leaders = [[one.evaluation_id for one in board.contenders] for board in selection.every_board]
    newest = selection.newest["evaluation_id"].reverse().to_list()
    ids = [*first, *interleaved([*leaders, newest]), *reversed(selection.by_id)]
    return [selection.by_id[key] for key in dict.fromkeys(ids) if key in selection.by_id]


def _pairing_columns(results: list[Result]) -> list[str]:
    """Returns the columns by which a document is found in another text, if there is one."""
    if len({result.corpus_fingerprint for result in results}) < 2:
        return []
    has_unhashed = any((result.format or 0) < _FIRST_WITH_HASHES for result in results)
    return ["text_hash", "chars", "words"] if has_unhashed else ["text_hash"]


def _fill(
    results: list[Result], parts_of: Callable[[Result], Parts], room: int, store: Store
) -> Parts:
    """Adds each result's parts if they fit, and stops after a batch of which nothing does."""

    def read(result: Result) -> Parts:
        try:
            return parts_of(result)
        except StoreError as error:
            warnings.warn(str(error), stacklevel=1)
            return {}

    parts: Parts = {}
    for start in range(0, len(results), _BATCH):
        room_before = room
        for own in store.each(read, results[start : start + _BATCH]):
            new = {name: part for name, part in own.items() if name not in parts}
            if _size(new) <= room:
                parts |= new
                room -= _size(new)
        if room == room_before:
            break
    return parts


def _index(selection: Selection) -> dict[str, Any]:
    """Lists the ranked results in their order, and then those that newer ones have replaced."""
    ranked = [result for board in selection.every_board for result in board.results]
    results: dict[str, ViewedResult] = {}
    for result in *ranked, *reversed(selection.results):
        results.setdefault(_key(result), result)
    regressions = _regressions(selection)
    of_scores, per_token = (_seed_variances(selection, per_token) for per_token in (False, True))
    rows = [
        _describe(result)
        | {"regressions": regressions.get((result.evaluation_id, result.model), [])}
        | {"colour": selection.colours[result.run]}
        | {"seed_variance": of_scores.get(_key(result))}
        | {"seed_variance_per_token": per_token.get(_key(result))}
        for result in results.values()
    ]
    names = rows[0] if rows else ["evaluation_id"]
    failures = [
        one.to_row() | {"key": key_of("failed", one.model, one.corpus or "")}
        for one in standing_failures(selection)
    ]
    return {
        "results": {name: [_plain(row[name]) for row in rows] for name in names},
        "failures": _plain(failures),
        "boards": {one.best.board: _board(one, selection) for one in selection.every_board},
        "out": _plain(shlex.quote(str(selection.store.root))),  # `Location` admits no credentials
        "record": _RECORD,
        "answers": _ANSWERS,
        "other_parts": _OTHER_PARTS,
    }


def _board(board: Board, selection: Selection) -> Row:
    domains = []
    if any(result.step is not None for result in board.results):  # only curves need them
        rows = selection.rows("domains", board.best.evaluation_id)
        domains = [one_line(row["domain"] or NO_DOMAIN) for row in rows]
    return {
        "title": short(board.title),
        "corpus": one_line(board.best.corpus),
        "runner_up": _key(board.contenders[:2][-1]),
        "domains": domains,
    }


def _regressions(selection: Selection) -> dict[tuple[str, str], list[Row]]:
    """Returns, by id and model, each measure that got worse, with its domain or None for all."""
    flagged = selection.changes.filter("is_regression", pl.col("suite").is_null())
    found: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for change in Change.from_frame(flagged):
        own = found[change.evaluation_id, change.model]
        domain = None if change.is_overall else change.domain or NO_DOMAIN
        rows = [{"moved": measure, "domain": domain} for measure in what_moved(change)]
        own += [row for row in rows if row not in own]
    return found


def _seed_variances(selection: Selection, per_token: bool) -> dict[str, list[float]]:
    """Returns, by a result's key, that of its recipe at its step, with the degrees of freedom."""
    variances: dict[str, list[float]] = {}
    for board in selection.every_board:
        recipes = recipes_in(Score((result,)) for result in board.results if result.rank)
        if has_seeds(recipes):
            steps = {result.step for result in board.results}
            by_step = {step: seed_variances(recipes, step, per_token) for step in steps}
            own = {_key(one): by_step[one.step].get(one.recipe or "") for one in board.results}
            variances |= {key: list(variance) for key, variance in own.items() if variance}
    return variances


def _describe(result: Result) -> Row:
    columns = result.to_row()
    doubts = list(doubts_about(result))
    if result.outdated:
        doubts.append(f"this result is outdated: {result.outdated}.")
    return {name: columns.get(name) for name in (*_RECORD, *_SCORES, *_OTHERS)} | {
        "key": _key(result),
        "run": result.run,
        "cut": result.protocol_label,
        "default_strides": list(default_strides(*(columns[name] for name in STRIDE_COLUMNS))),
        "options": scorer_of(result)[-1],
        "reading": reading_of(result),
        "marks": listed(marks_of(result), "" if isinstance(result, RankedResult) else "replaced"),
        "doubts": doubts,
        "bytes_per_token": result.bytes / (result.tokens or 1),
        "is_withheld": result.is_withheld,
    }


def _key(result: Result) -> str:
    return key_of(result.evaluation_id, result.model, result.corpus)


def _tables(result: Result, store: Store) -> Parts:
    key = result.evaluation_id
    domains = store.read_table("task_domains" if result.is_task else "domains", key)
    scores = [name for name in _SCORES if name in domains]
    ngrams = [row for row in store.rows("baselines", key) if row["baseline"].endswith("gram")]
    tables = {
        "domains": _columns(domains.select("domain", *scores)),
        "baselines": {name: [row[name] for row in ngrams] for name in ("baseline", "ppl", "bpb")},
    }
    if result.metrics:
        tables["metrics"] = _columns(Metric.to_frame(result.metrics))
    return {f"tables/{key}": _pack(tables)}


def _questions(result: Result, store: Store) -> Parts:
    """Packs the end of each question, which is where a prompt asks, by its document's number."""
    documents = store.read_table("documents", result.evaluation_id, ["document"])["document"]
    ends = {}
    for document, text in question_texts(result, documents, store).items():
        line = one_line(" ".join(text.split()))
        is_long = len(line) > _LONGEST_QUESTION
        ends[str(document)] = f"…{line[-_LONGEST_QUESTION:]}" if is_long else line
    return {f"questions/{result.corpus_fingerprint}": _pack(ends)}


class _Losses:
    """Packs each result's losses. Results that cut one text alike share all else, its outline."""

    def __init__(self, store: Store, floats: np.dtype[Any], pairing_columns: list[str]) -> None:
        self._store = store
        self._pairing_columns = pairing_columns
        self._floats = floats
        self._outlines: dict[str, str] = {}
        self.outline_of: dict[str, str] = {}

    def parts_of(self, result: Result) -> Parts:
        key = result.evaluation_id
        parts = _OTHER_PARTS if result.emitted.emitted_tokens else []
        sizes = ["document", "span", "tokens", "bytes", *(f"{part}_tokens" for part in parts)]
        nlls = ["nll", *(f"{part}_nll" for part in parts)]
        spans = self._store.read_table("spans", key, sizes + nlls)
        numbers = [spans[name] for name in nlls]
        spans = spans.select(sizes)
        questions = None
        if result.is_task:
            questions = stored_questions(self._store, key)
            documents = spans.select("document").unique(maintain_order=True)
            questions = documents.join(questions, "document", "left", maintain_order="left")
            numbers += [questions[name] for name in _ANSWERS]

        weights = key if result.is_sample else None  # a sample shares its weights with no other
        shared = repr((result.corpus_fingerprint, result.tokens_left_out, result.format, weights))
        name = hashlib.sha256(shared.encode() + spans.to_numpy().tobytes()).hexdigest()[:12]
        if name not in self._outlines:
            documents = self._documents(result, questions)
            outline = {"spans": _columns(spans), "documents": _columns(documents)}
            self._outlines[name] = _pack(outline)
        self.outline_of[key] = name
        losses = _compressed(np.concatenate(numbers).astype(self._floats).tobytes())
        return {f"outline/{name}": self._outlines[name], f"losses/{key}": losses}

    def _documents(self, result: Result, questions: pl.DataFrame | None) -> pl.DataFrame:
        key = result.evaluation_id
        columns = ["document", "document_id", "domain", "tokens_left_out"]
        documents = self._store.read_table("documents", key).select(columns + self._pairing_columns)
        if self._pairing_columns:  # a script's numbers hold fewer than 64 bits
            documents = documents.cast({"text_hash": pl.String})
        if result.is_sample:
            weights = self._store.read_table("samples", key, ["document", "weight"])
            documents = documents.join(weights, "document", "left", maintain_order="left")
        if questions is not None:
            documents = documents.with_columns(questions["answer"].str.head(_LONGEST_ANSWER))
        return documents


def _columns(table: pl.DataFrame) -> dict[str, list[Any]]:
    return {
        column.name: list(map(_plain, column)) if column.dtype == pl.String else column.to_list()
        for column in table
    }


def _plain(value: Any) -> Any:
    """Spells out control characters, so that no name can steer the text around it."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(own) for name, own in value.items()}
    return one_line(value) if isinstance(value, str) else value


def _pack(value: Mapping[str, Any]) -> str:
    return _compressed(to_json(value, inf_nan_mode="null"))


def _compressed(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 6, mtime=0)).decode()


def _size(parts: Parts) -> int:
    return sum(len(name) + len(part) + len('"":"",') for name, part in parts.items())
