"""Finds out, with a few short requests, what a server is and what it can do."""

import contextlib
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from typing import Any

from ray_eval.core.errors import suggest
from ray_eval.engines.served import (
    Address,
    NotFound,
    Refused,
    Server,
    ServerError,
    WrongAccess,
)
from ray_eval.engines.server import probes
from ray_eval.engines.server.api import Api, reads_answer
from ray_eval.engines.server.connection import Connection
from ray_eval.engines.server.entries import entries_in
from ray_eval.engines.server.llama_cpp import LlamaCppApi

TEXT = "The river rose by 3 metres in March 1947, and the old bridge fell. def f(x): return x"
"""A text that tokenizers cut in their own ways, and on which llama.cpp and Transformers agree."""

_PLAIN_IDS = tuple(range(40, 64))
_PROBE_TOKENS = 24


def api_of(server: Server, connection: Connection) -> Api:
    return (LlamaCppApi if server.is_llama_cpp else Api)(server, connection)


def contact(address: Address) -> Server:
    with contextlib.closing(Connection(address)) as connection:
        server = _listed(address, connection)
        api = _with_dialect(Api(server, connection))
        connection.has_answered = True
        ids = tuple(api.tokenize(TEXT) or _PLAIN_IDS)[:_PROBE_TOKENS]
        api.server = replace(api.server, probe_ids=ids)
        api.server = replace(api.server, scores_prompts=_echoes(api))
        api.server = replace(api.server, scores_full_windows=_scores_any_next(api))
        why_not_sampled = _why_not_sampled(api)
        if why_not_sampled and not api.server.scores_prompts:
            raise ServerError(f"{why_not_sampled} It also ignores or refuses `echo`.")
        threads = api.concurrency(len(ids) + 1)
        with ThreadPool(threads) as pool:
            under_load = pool.map(probes.probe, [api] * min(threads, 4))
        snapshot = probes.take_snapshot(api, under_load)
        return replace(api.server, snapshot=snapshot, why_not_sampled=why_not_sampled)


@reads_answer
def _listed(address: Address, connection: Connection) -> Server:
    """Chooses among its models. llama-server would answer under any name."""
    try:
        listed = connection.get_first("models")["data"]
    except NotFound:
        return Server(address)
    by_name = {name: one for one in listed for name in (one["id"], *(one.get("aliases") or ()))}
    names = [connection.quoted(one["id"]) for one in listed]
    if not listed:
        raise ServerError("the server lists no model. Check that it has loaded one.")
    if address.model is None and len(listed) > 1:
        raise WrongAccess(
            f"the server has several models. Give --served-model. {suggest('', names)}"
        )
    name = address.model or listed[0]["id"]
    if name not in by_name:
        raise WrongAccess(f"the server has no model {name!r}. {suggest(name, names)}")
    own = by_name[name]
    base = by_name.get(own.get("parent"), own)  # An adapter has its base's tokenizer and limit.
    meta = own.get("meta") or {}
    return Server(
        replace(address, model=name),
        is_llama_cpp=own.get("owned_by") == "llamacpp",
        source=connection.quoted(base.get("root") or base["id"]),
        limit=_count(base.get("max_model_len") or meta.get("n_ctx")),
        vocabulary=_count(meta.get("n_vocab")),
    )


def _with_dialect(api: Api) -> Api:
    if api.server.is_llama_cpp:
        native = LlamaCppApi(api.server, api.connection)
        with contextlib.suppress(NotFound):  # A gateway may pass on only /v1.
            native.tokenize(TEXT)
            return native
        api.server = replace(api.server, is_llama_cpp=False)
    try:
        api.complete(_PLAIN_IDS)
    except NotFound as error:
        cure = "Check the model's name, and that the URL ends in /v1."
        raise WrongAccess(f"{error} {cure}") from None
    except Refused:  # Some take no key that OpenAI's API lacks.
        api.server = replace(api.server, takes_extensions=False)
        api.complete(_PLAIN_IDS)
    return api


@reads_answer
def _echoes(api: Api) -> bool:
    """A server that ignores `echo` returns the one token that it generated."""
    ids = api.server.probe_ids
    try:
        choice = api.complete(ids, echo=True, logprobs=1)["choices"][0]
    except Refused:
        return False
    if len(entries_in(choice)) <= 1:
        return False
    api.score(ids)
    return True


@reads_answer
def _scores_any_next(api: Api) -> bool:
    server = api.server
    if not (server.scores_prompts and server.takes_extensions and server.limit):
        return False
    ids = server.probe_ids
    try:
        last = Api(replace(server, limit=len(ids)), api.connection).score(ids)[-1]
    except ServerError:
        return False
    return abs(last.logprob - api.score(ids)[-1].logprob) <= probes.MOST_NOISE


def _why_not_sampled(api: Api) -> str:
    """Also refuses a server that scores a token otherwise when it generates it."""
    ids = api.server.probe_ids
    try:
        tops = api.generated_tops(ids)
        if len(tops) < 2:  # and so nothing would show whether it draws as it says
            return "the server does not list the likeliest tokens when it generates."
        if probes.distance(tops, api.tops_after(ids)) > probes.MOST_NOISE:
            raise ServerError(
                "the server gives a token different log-probs in a prompt and when it generates, "
                "so it returns processed values, or has several models. Have it return raw ones."
            )
        api.generate(ids, 1, seed=0)
    except Refused as error:
        return str(error)
    return ""


def _count(given: Any) -> int | None:
    return given if isinstance(given, int) and given > 2 else None
