"""A server that misbehaves gives the right number, or a message that names the cause."""

import time

import numpy as np
import pytest

import ray_eval
from ray_eval import EvaluationError, InputError
from ray_eval.engines.server.entries import Entry
from ray_eval.engines.server.llama_cpp import _placed
from tests.servers.conftest import TEXTS
from tests.support import mock_server
from tests.support.mock_server import Reply, normalized
from tests.support.processes import command

KEY = "sk-not-to-be-seen"


def changing_prompts(change, longer_than=0):
    def before(request):
        if isinstance(request.get("prompt"), list) and len(request["prompt"]) > longer_than:
            request["prompt"] = change(request["prompt"])

    return {"before": before}


def changing_logprobs(change, longer_than=1):
    def after(_, answer):
        logprobs = answer["choices"][0].get("logprobs")
        if logprobs and len(logprobs["tokens"]) > longer_than:
            change(logprobs)

    return {"after": after}


def shifted(by):
    def change(logprobs):
        logprobs["token_logprobs"] = [v and v + by for v in logprobs["token_logprobs"]]
        for tops in filter(None, logprobs["top_logprobs"]):
            tops.update({token: value + by for token, value in tops.items()})

    return changing_logprobs(change)


def with_value(value):
    return changing_logprobs(lambda one: one["token_logprobs"].__setitem__(40, value), 50)


def without_an_entry(logprobs):
    for values in logprobs.values():
        del values[30]


FAULTS = {
    "ignores echo": ({"before": mock_server.without_echo}, "ignores or refuses `echo`"),
    "cuts": (changing_prompts(lambda ids: ids[-50:]), r"cuts a prompt of \d+ tokens to 50"),
    "pads": (changing_prompts(lambda ids: [257, *ids]), r"pads a prompt of \d+ tokens"),
    "replaces": (changing_prompts(lambda ids: [0, *ids[1:]], 50), "changes a prompt"),
    "logits": (shifted(4), "returns logits"),
    "negative logits": (shifted(-90), "returns logits"),
    "processed": (shifted(-1), "processed values"),
    "floor": (with_value(-9999.0), "floor of -9999"),
    "null": (with_value(None), "gives a token no log-prob"),
    "NaN": (with_value(float("nan")), "gives a token no log-prob"),
    "leaves out": (changing_logprobs(without_an_entry, 50), "leaves out some tokens' log-probs"),
    "no choices": ({"after": lambda _, answer: answer.pop("choices")}, "not have the form"),
    "a web page": ({"before": lambda _: Reply(200, b"<html>")}, "is not JSON"),
}


@pytest.mark.parametrize(
    ("fault", "speaks_only_openai"),
    # Only the ids in an answer show that a token was replaced.
    [
        (fault, only)
        for fault in FAULTS
        for only in (False, True)
        if (fault, only) != ("replaces", True)
    ],
)
def test_a_fault_is_named(server, job, fault, speaks_only_openai):
    hooks, message = FAULTS[fault]
    vars(server).update(hooks)
    if speaks_only_openai:
        own = server.before
        server.before = lambda request: mock_server.without_extensions(request) or own(request)
    with pytest.raises((InputError, EvaluationError), match=message):
        ray_eval.run(job)


def test_values_that_the_request_can_make_raw_are_right(server, bigram, job):
    """It returns processed values, and has defaults of its own for what a request leaves out."""

    def before(request):
        is_neutral = request.get("temperature") in (0, 1) and request.get("top_k") == -1
        server.table = bigram.table if is_neutral else normalized(bigram.table / 0.6)

    server.before = before
    job["models"] = {"source": server.url, "concurrency": 1}
    assert ray_eval.run(job)["nll"].item() == pytest.approx(sum(bigram.losses()))


@pytest.mark.parametrize(("noise", "from_prompt"), [(1, 0), (0.2, 0), (0.2, 10)])
def test_several_models_behind_one_url_get_no_result(server, bigram, job, noise, from_prompt):
    tables = [bigram.table, mock_server.noisy(bigram.table, noise)]

    def before(_):
        if len(server.sent()) >= from_prompt:
            server.table = tables[len(server.requests) % 2]

    server.before = before
    job["models"] = {"source": server.url, "concurrency": 1}
    with pytest.raises((InputError, EvaluationError), match=r"several models|changed while"):
        ray_eval.run(job)


@pytest.mark.parametrize("status", [0, 404, 500, 503, 521])
def test_an_outage_loses_only_the_requests_in_flight(server, bigram, job, status):
    failed = []

    def before(request):
        if len(server.sent()) > 10 and len(failed) < 3:
            failed.append(request)
            return Reply(status)
        return None

    server.before = before
    assert ray_eval.run(job)["nll"].item() == pytest.approx(sum(bigram.losses()))
    assert len(server.sent()) == len(TEXTS) + len(failed)


def test_retry_after_is_honoured(server, job):
    times = []

    def before(_):
        if server.sent():
            times.append(time.monotonic())
        return Reply(429, headers=[("Retry-After", "1")]) if len(times) == 1 else None

    server.before = before
    ray_eval.run(job | {"models": {"source": server.url, "concurrency": 1}})
    assert times[1] - times[0] >= 1


def test_a_wait_beyond_the_jobs_patience_is_not_begun(server, job):
    server.before = lambda _: Reply(429, headers=[("Retry-After", "3600")])
    with pytest.raises(InputError, match="asks for a wait of 3600 s"):
        ray_eval.run(job)


@pytest.mark.parametrize("concurrency", [None, 2])
def test_requests_run_side_by_side_up_to_the_limit(server, job, concurrency):
    limit = concurrency or 8
    # Longer at first, so that they overlap on a busy machine too.
    server.before = lambda _: time.sleep(0.03 if server.most_at_once >= limit else 0.3)
    keys = {"concurrency": concurrency} if concurrency else {}
    ray_eval.run(job | {"models": {"source": server.url, **keys}})
    assert server.most_at_once == limit


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "wants a key"),
        ("wrong", "does not take the key"),
        ("", "is not set"),
        ("a\nb", "no header"),
    ],
)
def test_a_wrong_key_fails_at_once(server, job, monkeypatch, given, message):
    server.key = KEY
    monkeypatch.setenv("KEY", given or "")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)  # which belongs to another service
    model = {"source": server.url, "api_key_env": None if given is None else "KEY"}
    with pytest.raises(InputError, match=message):
        ray_eval.run(job | {"models": model})
    assert len(server.requests) <= 1


def test_the_key_follows_no_redirect_and_no_proxy(server, bigram, job, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    job["models"] = {"source": server.url, "api_key_env": "KEY"}
    with mock_server.listening(mock_server.MockServer(bigram.table, bigram.folder)) as other:
        for name in "http_proxy", "HTTP_PROXY", "ALL_PROXY":
            monkeypatch.setenv(name, other.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        server.before = lambda _: Reply(307, headers=[("Location", f"{other.url}/models")])
        with pytest.raises(InputError, match="redirects"):
            ray_eval.run(job)
        assert not other.requests


@pytest.mark.parametrize("url", [f"http://me:{KEY}@127.0.0.1/v1", f"http://127.0.0.1/v1?key={KEY}"])
def test_a_key_in_the_url_is_refused_and_not_repeated(job, url):
    with pytest.raises(InputError, match="api_key_env") as raised:
        ray_eval.run(job | {"models": url})
    assert KEY not in str(raised.value)


def test_on_ray_the_key_reaches_no_output_and_the_servers_words_stay_text(
    server, bigram, job, tmp_path
):
    server.key = KEY
    server.version = f"v1 {KEY} \x1b[2J"
    refusal = Reply(400, {"error": {"message": f"\x1b[2J Bearer {KEY}"}})
    server.before = lambda request: refusal if ord("z") in list(request.get("prompt", ())) else None
    (tmp_path / "refused.txt").write_text("z" * 40)
    flags = ["--model", server.url, "--model", bigram.folder, "--api-key-env", "KEY"]
    flags += ["--corpus", job["corpora"][0]["source"], "--corpus", "refused.txt"]
    flags += ["--engine", "torch", "--executor", "ray", "--verbose"]
    with command("run", *flags, cwd=tmp_path, env={"KEY": KEY}) as run:
        pass
    assert (run.status, "Bearer [key]" in run.stderr) == (1, True)
    assert not any(text in run.stdout + run.stderr for text in (KEY, "\x1b[2J"))
    tables = ray_eval.open(tmp_path / "ray-eval-out")
    assert tables.results.filter(corpus="c.jsonl").collect()["nll"].to_list() == pytest.approx(
        [sum(bigram.losses())] * 2
    )
    stored = [
        repr(getattr(tables, name).collect().rows()) for name in ("results", "runs", "outcomes")
    ]
    files = [file for file in (tmp_path / "ray-eval-out").rglob("*") if file.is_file()]
    assert not any(KEY in text for text in stored)
    assert not any(KEY.encode() in file.read_bytes() for file in files)


@pytest.mark.parametrize(
    ("ids", "with_entries", "places"),
    [([1, 2, 3], [1, 3], [0, 2]), ([9, 8, 8, 5], [8, 5], [3]), ([8, 9, 8, 7], [8, 7], [3])],
)
def test_an_entry_that_could_be_either_tokens_is_not_used(ids, with_entries, places):
    entries = [Entry(token, -np.inf, {}) for token in with_entries]
    assert list(_placed(entries, ids)) == places
