"""Gives finished evaluations the measures that need only their text, such as baselines."""

from functools import partial

from ray_eval.corpus.shards import Plan
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.measures.base import Text
from ray_eval.spec.windows import Windowing
from ray_eval.steps.context import Context
from ray_eval.steps.cutting import plans_of
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.prepare import batches_of, prepare


def measure_text(finished: list[Evaluation], context: Context) -> None:
    store = context.store
    missing = {one.id: context.stored.missing_of_text(one) for one in finished}
    unmeasured = {one.id: one for one in finished if missing[one.id]}
    if context.stored.rescore:
        for measure in {type(one): one for own in missing.values() for one in own}.values():
            measure.forget(store)

    prepared = prepare(list(unmeasured.values()), context)
    for key, corpus in prepared.corpora.items():
        windowing = unmeasured[key].windowing
        reading = windowing.rule.reading
        files = unmeasured[key].corpus.read_with(prepared.tokenizers[key], reading)
        batches = partial(batches_of, files, reading, context)
        plan = partial(_plan, corpus, windowing, context)
        text = Text(store, files, corpus, windowing, batches, plan, context.executor.map)
        result = store.result(key)
        assert result
        for measure in missing[key]:
            context.progress.status(f"Computing the {measure.title} of {files.name}")
            measure.conclude_from_text(text, result)


def _plan(corpus: TokenizedCorpus, windowing: Windowing, context: Context, size: int) -> Plan:
    return plans_of([(corpus, windowing, size)], context)[0]
