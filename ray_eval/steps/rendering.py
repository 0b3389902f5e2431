"""A task of lm-eval becomes a file of requests in the store, which is all that workers need."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any

from ray_eval.core.errors import InputError
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import checksums
from ray_eval.core.progress import Progress
from ray_eval.corpus.listing import prompting_in_name
from ray_eval.corpus.lm_eval.exchange import Loaded, Rendering, Settings
from ray_eval.corpus.lm_eval.harness import Grader, Harness
from ray_eval.corpus.lm_eval.rendered import RenderedCorpus
from ray_eval.spec.job import LM_EVAL, Corpus, Job, Template, is_of_lm_eval, lm_eval_file
from ray_eval.store.cache import requests_file, requests_note
from ray_eval.store.store import Store


def rendered(job: Job, store: Callable[[], Store], progress: Progress, afresh: bool = False) -> Job:
    """Returns the job with a corpus for each task, or pooled group, that its lm-eval sources name.

    The store is opened only once they have all loaded.
    """
    asked = dict.fromkeys(filter(is_of_lm_eval, job.corpora))
    if not asked:
        return job
    harness = Harness()
    loaded = {corpus: _load(corpus, harness, progress) for corpus in asked}
    opened = store()
    corpora: list[Corpus] = []
    for corpus in job.corpora:
        if not is_of_lm_eval(corpus):
            corpora.append(corpus)
            continue
        for unit in loaded[corpus]:
            rendering = None if afresh else _stored(unit, opened)
            rendering = rendering or _render(unit, harness, opened, progress)
            _remark_on(unit, rendering, corpus, progress)
            file = opened.locate(requests_file(rendering.checksum))
            is_alone = len(loaded[corpus]) == 1
            corpora.append(_as_corpus(corpus, Grader(harness, unit), file, rendering, is_alone))
    return job.model_copy(update={"corpora": tuple(corpora)})


def _load(corpus: Corpus, harness: Harness, progress: Progress) -> list[Loaded]:
    progress.status(f"Loading {corpus.source}")
    file = lm_eval_file(corpus)
    name = Location.parse(file).url if file else str(corpus.source).removeprefix(LM_EVAL)
    if "://" in name:
        raise InputError(f"{name}: lm-eval reads a task from disk. Give a path.")
    settings = Settings(corpus.shots, corpus.seed, corpus.chat_template, corpus.max_documents)
    return harness.load(name, settings)


def _stored(unit: Loaded, store: Store) -> Rendering | None:
    """Returns None unless its requests are there, whole, and no file of the task has changed."""
    with contextlib.suppress(ValueError, TypeError, FileNotFoundError):
        rendering = Rendering(*json.loads(store.read(requests_note(unit.key)) or b""))
        content = store.read(requests_file(rendering.checksum)) or b""
        is_whole = hashlib.sha256(content).hexdigest().startswith(rendering.checksum)
        current = checksums(map(Location, rendering.files))
        if is_whole and current == list(rendering.files.values()):
            return rendering
    return None


def _render(unit: Loaded, harness: Harness, store: Store, progress: Progress) -> Rendering:
    progress.status(f"Rendering {unit.name}")
    content, rendering = harness.render(unit)
    store.write(requests_file(rendering.checksum), content)
    store.write(requests_note(unit.key), json.dumps(rendering).encode())
    return rendering


def _remark_on(unit: Loaded, rendering: Rendering, corpus: Corpus, progress: Progress) -> None:
    if rendering.unanswerable:
        progress.note(
            f"Warning: {rendering.unanswerable:,} question(s) of {unit.name} have a target that is "
            "none of their choices. They count as wrong, as they do in lm-eval.",
            once=True,
        )
    if corpus.shots and not (unit.shots or unit.is_text):
        name = unit.suites[0].name if unit.suites else unit.name
        progress.note(f"{name} sets num_fewshot to 0, which lm-eval never overrides.", once=True)


def _as_corpus(
    given: Corpus, grader: Grader, file: Location, rendering: Rendering, is_alone: bool
) -> Corpus:
    """The job's `name` goes to a corpus that `is_alone`, and otherwise to their suite."""
    unit = grader.loaded
    suites = [group._replace(name=group.name + prompting_in_name(given)) for group in unit.suites]
    if suites and given.name:
        suites[0] = suites[0]._replace(name=given.name)
    keys: dict[str, Any] = {
        "source": unit.source,
        "asked": given,
        "file": file,
        "name": given.name if is_alone else None,
        "suites": tuple(suites),
        "task": None if unit.is_text else Template(),
        "text_field": "text" if unit.is_text else None,
        "domain_field": "task" if unit.is_pooled else None,
        "shots": unit.shots,
        "chat_template": given.chat_template and not unit.is_text,
        "max_documents": None,
        "limit": given.max_documents,
        "grading": rendering.grading,
        "grader": grader,
    }
    return RenderedCorpus.model_construct(**dict(given) | keys)
