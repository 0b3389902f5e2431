"""Decodes the first window of a task, a chat or a prompt, which `plan` shows."""

import itertools
import os
from functools import partial

import numpy as np

from ray_eval.corpus.shards import Shard, windows_of
from ray_eval.corpus.task_tokens import choices_of
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.engines.base import Window
from ray_eval.measures.choices import window_of
from ray_eval.spec.job import scores_in_part
from ray_eval.spec.windows import TASK, Windowing
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.prepare import prepare
from ray_eval.store.columns import Row
from ray_eval.store.corpora import read_outline
from ray_eval.store.shard_reader import ShardReader
from ray_eval.store.store import Store

_Reading = tuple[TokenizedCorpus, Windowing, Tokenizer]


def previews(evaluations: list[Evaluation], context: Context) -> dict[str, Row | None]:
    """Returns them by evaluation id. Of a corpus with nothing left to score, one model has one."""
    shown = [one for one in context.stored.to_score(evaluations) if _has_prompts(one)]
    corpora = {one.corpus.fingerprint for one in shown}
    for evaluation in filter(_has_prompts, evaluations):
        if evaluation.corpus.fingerprint not in corpora:
            corpora.add(evaluation.corpus.fingerprint)
            shown.append(evaluation)
    if not shown:
        return {}

    prepared = prepare(shown, context)
    keys = {}
    readings = {}
    for one in shown:
        if one.id in prepared.corpora:
            corpus = prepared.corpora[one.id]
            keys[one.id] = corpus.key, one.windowing
            readings[keys[one.id]] = corpus, one.windowing, prepared.tokenizers[one.id]
    decoded = context.executor.map(partial(_preview, context.store), list(readings.values()))
    by_key = dict(zip(readings, decoded, strict=True))
    return {evaluation_id: by_key[key] for evaluation_id, key in keys.items()}


def _has_prompts(evaluation: Evaluation) -> bool:
    return evaluation.is_task or scores_in_part(evaluation.corpus.given)


def _preview(store: Store, reading: _Reading) -> Row | None:
    """Reads the ids as a worker does, so that what is shown is what is scored."""
    corpus, windowing, tokenizer = reading
    for part in range(len(corpus.parts)):
        if len(windows_of(corpus, part, read_outline(store, corpus, part), windowing)):
            break
    else:
        return None
    cut, tokens, windows = ShardReader(store).read(corpus, windowing, Shard(part, 0, 1, 0, 0))
    (row,) = tokens.document_at(cut.first_target).tolist()
    start, end = tokens.document_starts[row : row + 2]

    answer = None
    if windowing.protocol == TASK:
        question = tokens.questions[row].as_py()
        answer = question["answer"]
        choices = choices_of(question, tokens.ids[start:end])[: question["count"]]
        windows = [window_of(choice, windowing.context) for choice in choices]
    return {
        "document_id": tokens.documents["document_id"][row].as_py(),
        "is_whole": bool(cut.start[0] == start and cut.end[0] == end),
        "answer": answer,
        "windows": [_decoded(window, tokenizer) for window in windows],
    }


def _decoded(window: Window, tokenizer: Tokenizer) -> list[Row]:
    """Returns its text in runs that are scored or not."""
    text = tokenizer.decode(window.ids)
    starts = [0, *(np.flatnonzero(np.diff(window.targets)) + 1).tolist()]
    # A run that is decoded alone may lose its leading space, or begin inside a character.
    places = [
        len(os.path.commonprefix([tokenizer.decode(window.ids[:start]), text]))  # noqa: RUF071
        for start in starts
    ]
    return [
        {"text": text[begin:end], "is_scored": bool(window.targets[start])}
        for start, (begin, end) in zip(starts, itertools.pairwise([*places, None]), strict=True)
    ]
