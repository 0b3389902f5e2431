"""The reference leaves its hidden states and its head in the store.

A candidate scores the same windows, and rebuilds the reference's distribution from them.
"""

import functools
import hashlib
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ray_eval.corpus.shards import Shard
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.engines.base import Ability, Engine, Scores, Window, by_window
from ray_eval.measures.base import Ask, Committed, Measure
from ray_eval.measures.divergence.reduction import LISTED, PairReduction
from ray_eval.measures.sums import ScoredShard, Sums, frame_of, tallies_of
from ray_eval.measures.tops import TOPS, score_with_tops
from ray_eval.spec.job import Job, is_served
from ray_eval.spec.windows import Ints
from ray_eval.stats.withholding import withheld, withheld_in
from ray_eval.store.columns import Row
from ray_eval.store.corpora import read_part
from ray_eval.store.references import INDEX, TOPS_BYTES, Kept, StateSet, StoredStates
from ray_eval.store.replacing import replacing
from ray_eval.store.schemas import OF_EVERY_COMPARISON
from ray_eval.store.shard_reader import Filled
from ray_eval.store.store import Store

TOKENS_BEFORE = 24

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class ReferenceStates(Measure):
    states: StateSet

    title = "a gate"
    needs = Ability.STATES

    def asker(self, shard: Shard, read: Filled) -> Ask:
        kept = self.states.kept

        def keep_states(engine: Engine, windows: list[Window]) -> list[Scores]:
            from ray_eval.measures.divergence import kld

            head = self.states.head
            is_due = shard.start == 0 and not head.exists()  # not by every worker at once
            return kld.score_keeping_states(engine, windows, head if is_due else None)

        def ask(engine: Engine, some: slice) -> list[Scores]:
            passes = []
            if kept.states:
                passes.append(keep_states(engine, read.windows[some]))
            if kept.tops:
                passes.append(_keep_tops(engine, read.windows[some]))
            return [
                {"logprob": own[0]["logprob"], "state": np.hstack([one["state"] for one in own])}
                for own in zip(*passes, strict=True)
            ]

        return ask

    def sum(self, scored: ScoredShard) -> Sums:
        first_targets = scored.places[_starts(scored.windows)[:-1]]
        rows = scored.tokens.document_at(first_targets)
        documents = scored.tokens.documents["tokens_hash"].take(rows).to_pylist()
        windows = [
            (_hash_of(window), document, score["state"].tobytes())
            for window, document, score in zip(
                scored.windows, documents, scored.scores, strict=True
            )
        ]
        return Sums(tallies={"states": self.states.write(scored.shard, windows)})


class ReferenceTops(Measure):
    """Says what `ReferenceStates` needs of an engine when it keeps the likeliest tokens."""

    title = "a server's gate"
    needs = Ability.LOGITS

    @classmethod
    def is_asked_by(cls, job: Job) -> bool:
        return job.gate is not None and kept_for(job).tops


def _keep_tops(engine: Engine, windows: list[Window]) -> list[Scores]:
    """Float32 holds any id exactly."""
    kept: list[Scores] = []
    for scores in score_with_tops(engine, windows):
        rows = np.stack([scores[name] for name in TOPS], 1).astype(np.float32, order="C")
        kept.append({"logprob": scores["logprob"], "state": rows.view(np.uint8)})
    return kept


def kept_for(job: Job) -> Kept:
    """Returns what a gate's reference must leave for its candidates."""
    served = [is_served(model) for model in job.models]
    return Kept(states=not all(served) or bool(job.gate and job.gate.noise_floor), tops=any(served))


def index_of_states(shards: Committed) -> pl.DataFrame:
    """Returns where `ReferenceStates` has put each window's states."""
    return pl.concat(
        pl.DataFrame(tallies_of(shard)["states"], INDEX, orient="row")
        for group in shards.read()
        for shard in group
    )


@dataclass(frozen=True)
class Divergence(Measure):
    reference: StoredStates
    reference_tokenizer: str
    """Its fingerprint."""
    record: Row
    """The columns of `comparisons` that say what is compared."""
    replaces: datetime | None
    """When the stored comparison was made, if there is one."""
    cache_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """It is new for each pass, so that a worker reads the reference's indexes again."""

    title = "a gate"
    needs = Ability.STATES
    is_by_document = True

    @property
    def listing(self) -> str:
        return self.reference.scoring

    @classmethod
    def is_asked_by(cls, job: Job) -> bool:
        return job.gate is not None and kept_for(job).states

    def asker(self, shard: Shard, read: Filled) -> Ask:
        windows = read.windows
        content = self.reference.read([_hash_of(window) for window in windows], self.cache_key)
        states = np.frombuffer(content, np.uint8).reshape(shard.targets, -1)
        starts = _starts(windows)

        def ask(engine: Engine, some: slice) -> list[Scores]:
            first, stop, _ = some.indices(len(windows))
            own_states = states[starts[first] : starts[stop]]
            return self._compare(engine, windows[some], own_states)

        return ask

    def _compare(self, engine: Engine, windows: list[Window], rows: Bytes) -> list[Scores]:
        from ray_eval.measures.divergence import kld

        states = rows[:, :-TOPS_BYTES].copy() if self.reference.kept.tops else rows
        return kld.score_against(engine, windows, self.reference.head, states)

    def sum(self, scored: ScoredShard) -> Sums:
        return Sums(listed=scored.token_lists() | {name: scored.all(name) for name in LISTED})

    def conclude(self, shards: Committed) -> None:
        reduction = PairReduction(shards.drawn)
        methods: set[str] = set()  # a stored result keeps its own, which may be another build's
        for group in shards.read():
            reduction.add(group)
            methods.update(frame_of(group, ["method"])["method"].unique())
        measured, tables = reduction.finish()
        measured["method"] = "; ".join(sorted(methods))
        if shards.is_too_lossy:
            measured = withheld(measured)
            tables = {name: withheld_in(table) for name, table in tables.items()}
        tokenizer = shards.store.tokenizer(self.reference_tokenizer)
        tables["worst_tokens"] = _with_texts(reduction.worst, shards, tokenizer)

        key = self.record["comparison_id"]
        with replacing(shards.store, "comparisons", key, OF_EVERY_COMPARISON) as store:
            for name, table in tables.items():
                store.write_table(name, key, [table.fill_nan(None)])
            store.write_comparison(self.record | measured | {"created_at": datetime.now(UTC)})

    def is_concluded(self, store: Store, evaluation_id: str) -> bool:
        stored = store.comparison(self.record["comparison_id"])
        return stored is not None and stored.created_at != self.replaces


class ServerDivergence(Divergence):
    """A server gives only its likeliest tokens, so it has no exact KLD."""

    def _compare(self, engine: Engine, windows: list[Window], rows: Bytes) -> list[Scores]:
        logprob, top, top_logprob = rows[:, -TOPS_BYTES:].copy().view(np.float32).T
        of_reference = by_window(
            windows,
            kld=np.full(len(rows), np.nan, np.float32),
            reference_logprob=logprob,
            reference_top=top.astype(np.int64),
            reference_confidence=np.exp(top_logprob),
        )
        both = zip(score_with_tops(engine, windows), of_reference, strict=True)
        return [{**own, **other} for own, other in both]


def _hash_of(window: Window) -> int:
    content = window.ids.tobytes() + window.targets.tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _starts(windows: list[Window]) -> Ints:
    """Returns where each window's targets begin among all of them, and where the last ends."""
    return np.cumsum([0, *(np.count_nonzero(window.targets) for window in windows)])


def _with_texts(worst: pl.DataFrame, shards: Committed, tokenizer: Tokenizer) -> pl.DataFrame:
    corpus = shards.corpus
    read = functools.lru_cache(1)(
        lambda part: read_part(shards.store, corpus, part, ["record", "ids"])
    )

    def ids_before(document: int, position: int) -> list[int]:
        part = int(np.searchsorted(corpus.record_starts, document, side="right")) - 1
        table = read(part)
        row = np.searchsorted(table["record"].to_numpy(), document - corpus.record_starts[part])
        ids = table["ids"][int(row)].values.to_numpy()
        return list(ids[max(position - TOKENS_BEFORE, 0) : position].tolist())

    befores = [ids_before(*place) for place in worst.select("document", "position").rows()]

    def texts(column: str) -> pl.Series:
        found = [
            tokenizer.decode_next(before, token)[1] if token >= 0 else None
            for before, token in zip(befores, worst[column], strict=True)
        ]
        return pl.Series(found, dtype=pl.String)

    return worst.with_columns(
        text_before=pl.Series([tokenizer.decode_next(before)[0] for before in befores]),
        token=texts("token_id"),
        top_token=texts("top"),
        reference_top_token=texts("reference_top"),
    )
