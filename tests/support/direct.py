"""Takes a corpus through tokenizing, scoring and reducing in this process, without Ray."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray_eval
from ray_eval import scoring, shards
from ray_eval.corpus import tokens
from ray_eval.corpus.listing import find_corpus
from ray_eval.corpus.tokenizer import load_tokenizer
from ray_eval.store.schemas import TABLES
from ray_eval.store.store import Store
from ray_eval.windows import RULES, Windowing
from tests.support.corpora import write_jsonl


def converted(tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return load_tokenizer(folder, None, False)


def evaluate(
    folder,
    records,
    tokenizer,
    engine,
    protocol="sliding",
    context=16,
    *,
    max_windows=None,
    shard_tokens=100,
    **corpus,
):
    """The tables, collected, with `result` for the one row of results."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    files = find_corpus(ray_eval.Corpus(source=write_jsonl(folder / "c.jsonl", records), **corpus))
    store, rule = Store.open(str(folder / "out"), create=True), RULES[protocol]
    windowing = Windowing(protocol, context, context // 2 if rule.has_stride else None, max_windows)
    pieces = [piece for batch in files.batches() for piece in batch]
    parts = tokens.write_parts(
        store.part_writer("key", 0), pieces, files.given, rule.reading, tokenizer
    )
    tokenized = tokens.TokenizedCorpus("key", "", tokenizer.specials, tuple(parts))
    lengths = [(part, store.read_lengths(tokenized, part)) for part in range(len(parts))]
    plan = shards.plan_parts(tokenized, lengths, windowing, shard_tokens)

    assignment = scoring.Assignment("id", tokenized, windowing, shard_tokens, {}, keep_tokens=True)
    scorer = scoring.Scorer(engine, ThreadPoolExecutor(1), store)
    for shard in plan.shards:
        scorer.score(assignment, shard)
    record = dict.fromkeys(TABLES["results"]) | {"evaluation_id": "id"}
    assert scoring.finish(store, assignment, plan, record) == []
    opened = ray_eval.open(folder / "out")
    tables = {name: getattr(opened, name).collect() for name in TABLES}
    return tables | {"result": tables["results"].row(0, named=True)}
