"""What a reference and a candidate do beyond a plain evaluation.

The reference leaves its hidden states and its head in the store. A candidate scores the same
shards, and rebuilds the reference's distribution from them.
"""

import functools
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ray_eval.assignment import Ask, Assignment, BadScores, generation
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.engines import options
from ray_eval.engines.base import Engine, NoHead, Scores, Window
from ray_eval.evaluation import Evaluation
from ray_eval.fingerprints import digest
from ray_eval.gating.worst_tokens import in_context
from ray_eval.shards import Plan, Shard
from ray_eval.stats.reduce_pair import LISTED, PairReduction
from ray_eval.store.store import SEAL_BYTES, Row, Store

if TYPE_CHECKING:
    import torch

    from ray_eval.engines.head import Head

MAX_STATE_BYTES = 2**28  # of one shard, which a worker holds in memory


def state_bytes(evaluation: Evaluation) -> int:
    """What a reference stores for a token. Its head takes as much for each vocabulary entry."""
    return evaluation.checkpoint.width * (4 if evaluation.dtype == "float32" else 2)


def reference_home(evaluation: Evaluation, versions: dict[str, str]) -> str:
    """The folder of a model's head, and of its states on every corpus."""
    checkpoint = evaluation.checkpoint
    settings = evaluation.engine, evaluation.dtype, options.significant(evaluation.options)
    model = checkpoint.fingerprint, checkpoint.given.trust_remote_code
    return f"cache/references/{digest([model, settings, versions])[:16]}"


@dataclass(frozen=True, kw_only=True)
class Reference(Assignment):
    """Its shards stay, each with a file of states that was written before it."""

    home: str
    always_lists_tokens: ClassVar[bool] = True

    @functools.cached_property
    def folder(self) -> str:
        return f"{self.home}/{self.evaluation_id}-{self.way}"

    @property
    def head_file(self) -> str:
        return f"{self.home}/head"

    def states_file(self, shard: Shard) -> str:
        return f"{self.folder}/{_states_name(shard)}"

    def left(self, store: Store, plan: Plan) -> set[Shard]:
        """Also takes back the shards that have lost their states, or the head that they wrote."""
        files = store.committed(self.folder)
        widths = {s: (files.get(_states_name(s), 0) - SEAL_BYTES) / s.targets for s in plan.shards}
        whole = max(1, *widths.values())  # a file that was cut short has fewer bytes a token
        left = {s for s in plan.shards if s.name not in files or widths[s] != whole}
        if not store.holds(self.head_file):
            left.add(plan.shards[0])
        for shard in left:
            if shard.name in files:
                store.discard_shards(f"{self.folder}/{shard.name}")
        return left

    def start_afresh(self, store: Store, occasion: object) -> None:
        """Once for an occasion, so that a rescoring that was interrupted resumes."""
        marker = f"{self.folder}/afresh-{digest(occasion)}"
        if not store.holds(marker):
            store.discard_shards(self.folder)
            store.write_sealed(marker, b"")

    def asker(self, store: Store, shard: Shard, windows: list[Window]) -> Ask:
        from ray_eval.engines import divergence

        def ask(engine: Engine, some: slice) -> list[Scores]:
            with _needing_head():
                head, scores = divergence.score_keeping_states(engine, windows[some])
            if shard.start == 0 and not store.holds(self.head_file):  # not by every worker at once
                store.write_sealed(self.head_file, divergence.head_to_bytes(head))
            return scores

        return ask

    def take(
        self, store: Store, shard: Shard, windows: list[Window], scores: list[Scores]
    ) -> dict[str, NDArray[Any]]:
        states = b"".join(score["state"].tobytes() for score in scores)
        store.write_sealed(self.states_file(shard), states, _seal_of(windows))
        return {}


@dataclass(frozen=True, kw_only=True)
class Candidate(Assignment):
    reference: Reference
    tokenizer: Tokenizer
    record: Row
    """Of the comparison."""
    replaces_comparison: datetime | None
    always_lists_tokens: ClassVar[bool] = True

    @property
    def key(self) -> str:
        return str(self.record["comparison_id"])

    @functools.cached_property
    def folder(self) -> str:
        way = digest([self.way, self.reference.folder])[:16]
        return f"shards/{self.key}/{generation(self.replaces_comparison)}/{way}"

    @property
    def spent_folders(self) -> list[str]:
        return [f"shards/{self.key}"]

    def asker(self, store: Store, shard: Shard, windows: list[Window]) -> Ask:
        from ray_eval.engines import divergence

        content = _read(store, self.reference.states_file(shard), _seal_of(windows))
        states = np.frombuffer(content, np.uint8).reshape(shard.targets, -1)
        starts = np.cumsum([0, *(np.count_nonzero(window.targets) for window in windows)])
        head_on = functools.partial(_head, store, self.reference.head_file)

        def ask(engine: Engine, some: slice) -> list[Scores]:
            first, stop, _ = some.indices(len(windows))
            theirs = states[starts[first] : starts[stop]]
            with _needing_head():
                return divergence.score_against(engine, windows[some], head_on, theirs)

        return ask

    def take(
        self, store: Store, shard: Shard, windows: list[Window], scores: list[Scores]
    ) -> dict[str, NDArray[Any]]:
        return {name: np.concatenate([score[name] for score in scores]) for name in LISTED}

    def is_concluded(self, store: Store) -> bool:
        stored = store.comparison(self.key)
        return stored is not None and stored["created_at"] != self.replaces_comparison

    def conclude(self, store: Store, shards: Iterator[list[pa.Table]]) -> None:
        reduction = PairReduction()
        for group in shards:
            reduction.add(group)
        measured, tables = reduction.finish()
        worst = in_context(reduction.worst, store, self.corpus, self.tokenizer)
        for name, table in (tables | {"worst_tokens": worst}).items():
            store.write_table(name, self.key, [table])
        made = {
            "versions": json.dumps(self.versions),
            "reference_versions": json.dumps(self.reference.versions),
            "created_at": datetime.now(UTC),
        }
        store.write_comparison(self.record | measured | made)


def _states_name(shard: Shard) -> str:
    return shard.name.replace(".parquet", ".states")


def _seal_of(windows: list[Window]) -> int:
    """Ties states to the very ids and targets that they came from."""
    return zlib.crc32(b"".join(part.tobytes() for window in windows for part in window))


def _read(store: Store, file: str, seal: int = 0) -> bytes:
    if (content := store.read_sealed(file, seal)) is None:
        store.discard_shards(file)
        raise BadScores(
            f"the reference's {store.root / file} is missing or damaged. Run the job again, which "
            "makes that part anew."
        )
    return content


@functools.lru_cache(maxsize=1)
def _head(store: Store, file: str, device: "torch.device") -> "Head":
    from ray_eval.engines.divergence import head_from_bytes

    return head_from_bytes(_read(store, file), device)


@contextmanager
def _needing_head() -> Iterator[None]:
    try:
        yield
    except NoHead:
        raise BadScores(
            "this engine cannot apply the model's output head apart from its body, which KLD "
            "needs. Try the other engine, or score both models with `run` and use `compare`."
        ) from None
