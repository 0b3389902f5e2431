"""Gives finished evaluations the measures that need only their text, such as baselines."""

from functools import partial

from ray_eval.corpus.shards import Plan
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.measures.base import Text
from ray_eval.spec.windows import Windowing
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.plan import plans_of
from ray_eval.steps.prepare import batches_of, prepare


def measure_text(finished: list[Evaluation], context: Context) -> None:
    store, by_id = context.store, {e.id: e for e in finished}
    lacking = {key: some for key, e in by_id.items() if (some := context.stored.lacking_of_text(e))}
    if context.stored.rescore:
        for measure in {type(m): m for some in lacking.values() for m in some}.values():
            measure.forget(store)
    prepared = prepare([by_id[key] for key in lacking], context)
    for key, corpus in prepared.corpora.items():
        windowing = by_id[key].windowing
        files = by_id[key].corpus.read_with(prepared.tokenizers[key], windowing.rule.reading)
        batches = partial(batches_of, files, windowing.rule.reading, context)
        plan = partial(_plan, corpus, windowing, context)
        text = Text(store, files, corpus, windowing, batches, plan, context.executor.map)
        for measure in lacking[key]:
            context.progress.status(f"Computing the {measure.title} of {files.name}")
            measure.conclude_from_text(text, store.result(key) or {})


def _plan(corpus: TokenizedCorpus, windowing: Windowing, context: Context, size: int) -> Plan:
    return plans_of([(corpus, windowing, size)], context)[0]
