"""Decides when a server's unfinished work may go on, and confirms its tokenizer.

A server has a new fingerprint in every job, so no result of it is ever reused. An evaluation that
was cut off goes on under the fingerprint that it was begun with, if the server's probes agree.
"""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.engines.served import Refused, ServerError, Snapshot
from ray_eval.spec.job import Job
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.pairs import pairs_of
from ray_eval.store import cache
from ray_eval.store.store import Store


def resumed(evaluation: Evaluation, store: Store) -> Evaluation:
    server = evaluation.checkpoint.server
    if not server:
        return evaluation
    from ray_eval.engines.server.probes import are_alike

    with contextlib.suppress(ValueError, KeyError, TypeError):  # no note, or a damaged one
        note = json.loads(store.read(cache.server_note(_key(evaluation))) or b"")
        has_ended = any(store.result(key) or store.comparison(key) for key in note["ends"])
        if not has_ended and are_alike(Snapshot(**note["snapshot"]), server.snapshot):
            return replace(evaluation, begun_as=note["fingerprint"])
    return evaluation


def note_begun(job: Job, evaluations: Sequence[Evaluation], store: Store) -> None:
    """Notes what each server answers now, and the ids whose rows will end its evaluation."""
    served = [one for one in evaluations if one.is_served]
    pairs = pairs_of(job, evaluations) if served else []
    for evaluation in served:
        assert evaluation.checkpoint.server
        own = [pair.id for pair in pairs if evaluation in (pair.reference, pair.candidate)]
        note = {
            "fingerprint": evaluation.fingerprint,
            "snapshot": asdict(evaluation.checkpoint.server.snapshot),
            "ends": [evaluation.id, *own],
        }
        store.write(cache.server_note(_key(evaluation)), json.dumps(note).encode())


def _key(evaluation: Evaluation) -> str:
    assert evaluation.checkpoint.server
    address = evaluation.checkpoint.server.address
    text = evaluation.corpus.fingerprint, asdict(evaluation.windowing)
    return digest([address.url, address.model, evaluation.checkpoint.name, text])[:16]


def tokenizer_fault(evaluation: Evaluation, tokenizer: Tokenizer) -> str | None:
    """Says why the ids of this tokenizer cannot be sent to its server, if so."""
    from ray_eval.engines.server.contact import TEXT
    from ray_eval.engines.server.engine import Client

    checkpoint = evaluation.checkpoint
    assert checkpoint.server
    own = next(tokenizer.ids_of([TEXT])).tolist()
    try:
        with contextlib.closing(Client(checkpoint.server)) as client:
            ids = client.api.tokenize(TEXT)
            if ids == own:
                return None
            # One that the job names may cut the text otherwise, if the server reads its ids so too.
            text = client.api.text_of(own) if checkpoint.given.tokenizer or not ids else ""
    except Refused:
        text = ""
    except ServerError as error:
        return f"{checkpoint.name}: {error}"
    if text is None:
        is_given = checkpoint.given.tokenizer or evaluation.tokenized_as
        cure = "Name its tokenizer with --tokenizer."
        return None if is_given and not ids else f"{checkpoint.name} cannot confirm its ids. {cure}"
    if TEXT in text:
        return None
    return (
        f"{checkpoint.name} has other token ids than {evaluation.reader.checkpoint.tokenizer}. "
        "Check which model it serves, and name that one's tokenizer with --tokenizer."
    )
