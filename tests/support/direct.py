"""Takes a corpus through tokenizing, scoring and reducing in this process, without Ray."""

import tempfile
from concurrent.futures import Executor, Future
from datetime import UTC, datetime
from pathlib import Path

import ray_eval
from ray_eval import scoring, shards
from ray_eval.assignment import Assignment
from ray_eval.corpus import tokens
from ray_eval.corpus.listing import find_corpus
from ray_eval.corpus.tokenizer import load_tokenizer
from ray_eval.fingerprints import digest
from ray_eval.gating.assignments import Candidate, Reference
from ray_eval.store.schemas import COMPARISON_TABLES, TABLES
from ray_eval.store.store import Store
from ray_eval.windows import RULES, Windowing
from tests.support.corpora import batches_of, write_jsonl


def converted(tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return load_tokenizer(folder, None, False)


class _ThisThread(Executor):
    """vLLM runs only in the thread that loaded it."""

    def submit(self, function):
        (future := Future()).set_result(function())
        return future


class Setting:
    """A corpus that is tokenized and planned, in the store `out` under a folder."""

    def __init__(
        self,
        folder,
        records,
        tokenizer,
        protocol="sliding",
        context=16,
        *,
        max_windows=None,
        shard_tokens=100,
        **corpus,
    ):
        source = write_jsonl(folder / "c.jsonl", records)
        files = find_corpus(ray_eval.Corpus(source=source, **corpus))
        self.out, self.tokenizer, rule = folder / "out", tokenizer, RULES[protocol]
        self.store = store = Store.open(str(self.out), create=True)
        stride = context // 2 if rule.has_stride else None
        windowing = Windowing(protocol, context, stride, max_windows)
        key = digest([files.fingerprint, tokenizer.fingerprint, protocol])
        how = files.given, rule.reading, tokenizer
        parts = [
            part
            for number, batch in enumerate(batches_of(files))
            for part in tokens.write_parts(store.part_writer(key, number), batch, *how)
        ]
        store.keep_tokenizer(tokenizer)
        specials = tokens.specials_for(files.given, tokenizer)
        tokenized = tokens.TokenizedCorpus(key, tokenizer.fingerprint, specials, tuple(parts))
        outlines = [(part, store.read_outline(tokenized, part)) for part in range(len(parts))]
        self.plan = shards.plan_parts(tokenized, outlines, windowing, shard_tokens)
        self.common = tokenized, windowing, shard_tokens, {}, True
        self.record = dict.fromkeys(TABLES["results"]) | vars(windowing) | files.record()
        self.record |= {"corpus": "c", "join": rule.reading.join}

    def score(self, engine, key="id", temperatures=(), **record):
        self._carry_out(engine, Assignment(key, *self.common, None, temperatures), **record)

    def score_reference(self, engine):
        self.reference = Reference("reference", *self.common, home="cache/references/model")
        self._carry_out(engine, self.reference)

    def score_candidate(self, engine, key="candidate", one_by_one=False):
        """The comparison's tables, with `row` for its row of comparisons."""
        names = dict.fromkeys(["comparison_id", "reference", "candidate", "corpus"], key)
        candidate = Candidate(
            key,
            *self.common,
            reference=self.reference,
            tokenizer=self.tokenizer,
            record=names | {"is_noise_floor": False},
            replaces_comparison=None,
        )
        self._carry_out(engine, candidate, one_by_one)
        opened = ray_eval.open(self.out)
        own = {n: getattr(opened, n).filter(comparison_id=key).collect() for n in COMPARISON_TABLES}
        return own | {"row": own["comparisons"].row(0, named=True)}

    def _carry_out(self, engine, assignment, one_by_one=False, **record):
        scorer = scoring.Scorer(engine, _ThisThread(), self.store)
        for shard in sorted(assignment.left(self.store, self.plan)):
            scorer.score(assignment, shard, one_by_one)
        listing = {"evaluation_id": assignment.evaluation_id, "listed_at": datetime.now(UTC)}
        record = self.record | listing | record
        assert scoring.finish(self.store, assignment, self.plan, record) == []


def evaluate(folder, records, tokenizer, engine, *arguments, **keywords):
    """The tables, collected, with `result` for the one row of results."""
    setting = Setting(
        Path(tempfile.mkdtemp(dir=folder)), records, tokenizer, *arguments, **keywords
    )
    setting.score(engine)
    opened = ray_eval.open(setting.out)
    tables = {name: getattr(opened, name).collect() for name in TABLES}
    return tables | {"result": tables["results"].row(0, named=True)}
