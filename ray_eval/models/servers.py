"""Makes a checkpoint of a server's URL. No file tells its weights, so it is new in every job."""

import uuid

from ray_eval.core.errors import BrokenModel, InputError
from ray_eval.engines.served import Address, Server, ServerError, WrongAccess
from ray_eval.models.checkpoint import LIMIT, Checkpoint
from ray_eval.models.finding import find_tokenizer
from ray_eval.models.sources import NoSource, Source
from ray_eval.spec.job import Model, name_of


def find_server(model: Model, patience: float, *, is_candidate: bool) -> Checkpoint:
    """A gate's candidate needs no prompt log-probs, and may take its reference's tokenizer."""
    from ray_eval.engines.server.contact import contact

    name = name_of(model)
    address = Address(
        model.source, model.served_model, model.api_key_env, model.concurrency, patience
    )
    try:
        server = contact(address)
    except WrongAccess as error:
        raise InputError(f"{name}: {error}") from None
    except ServerError as error:
        raise BrokenModel(f"{name}: {error}") from None
    if not (server.scores_prompts or is_candidate):
        raise BrokenModel(
            f"{name}: the server ignores or refuses `echo`, as llama-server does, so it gives no "
            "log-probs of a prompt, and no perplexity. Check it as a candidate of `ray-eval gate`."
        )
    url = NoSource(model.source)
    tokenizer: Source = url
    if model.tokenizer:
        tokenizer = find_tokenizer(model.tokenizer)
    elif not is_candidate and model.trust_remote_code:
        raise InputError(f"{name}: a server must not choose what code runs. Give --tokenizer.")
    elif not is_candidate:
        tokenizer = _named_tokenizer(name, server)
    config = {LIMIT: server.longest_window, "vocab_size": server.vocabulary}
    return Checkpoint(name, model, uuid.uuid4().hex, url, tokenizer, url, config, server=server)


def _named_tokenizer(name: str, server: Server) -> Source:
    source = server.source or ""
    cure = "Name its tokenizer with --tokenizer."
    if not source or "://" in source:  # A server must not send the job to another host.
        raise BrokenModel(f"{name}: the server names no model on the hub or in a folder. {cure}")
    try:
        return find_tokenizer(source)
    except InputError:
        raise BrokenModel(
            f"{name}: the server calls its model {source!r}, which was not found here or on the "
            f"hub. {cure}"
        ) from None
