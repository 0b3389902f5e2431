"""A URL is a model."""

import itertools
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

import ray_eval
from ray_eval import EvaluationError, InputError
from tests.servers.conftest import TEXTS
from tests.support import mock_server, reference, tasks, tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.mock_server import LIMIT, TOKENIZER, Reply, noisy
from tests.support.pages import said


def nll_of(job, **how):
    return ray_eval.run(job, **how)["nll"].item()


@pytest.fixture
def contextual(server, tmp_path):
    """The server has a model to which every token of a window matters."""
    folder = tiny.save(tmp_path / "model", "llama", TOKENIZER, max_position_embeddings=LIMIT)
    model = AutoModelForCausalLM.from_pretrained(folder)

    @torch.no_grad()
    def logprobs(ids):
        return model(torch.tensor([ids])).logits[0].double().log_softmax(1).numpy()

    server.logprobs = logprobs
    return folder, model


@pytest.mark.parametrize(("protocol", "context"), [("sliding", LIMIT), ("lm-eval", LIMIT - 1)])
def test_windows_that_fill_its_limit_score_as_in_transformers(
    contextual, job, tmp_path, protocol, context
):
    texts = [letters(length) for length in (1, LIMIT - 2, LIMIT - 1, LIMIT, 2 * LIMIT)]
    job |= {"corpora": write_jsonl(tmp_path / "long.jsonl", texts), "protocols": protocol}
    (row,) = ray_eval.run(job).to_dicts()
    assert row["context"] == context
    expected = reference.evaluate(contextual[0], protocol, texts, context)
    assert (row["tokens"], row["nll"]) == (len(expected), pytest.approx(sum(expected)))
    assert (row["engine"], row["method"]) == ("server", "prompt log-probs from mock-1")


def test_a_task_has_the_log_probs_of_transformers(contextual, job, tmp_path):
    records = tasks.quiz(6)
    ray_eval.run(job | {"corpora": write_jsonl(tmp_path / "quiz.jsonl", records)})
    expected = tasks.log_probs(contextual[1], TOKENIZER, records, LIMIT)
    found = ray_eval.open(job["out"]).choices.collect()["log_prob"]
    assert found.to_list() == pytest.approx(list(itertools.chain(*expected)), abs=1e-4)


@pytest.mark.parametrize("before", [lambda _: None, mock_server.without_extensions])
def test_a_lone_ending_counts_if_the_server_would_write_it(server, bigram, job, tmp_path, before):
    server.before = before
    server.table = bigram.table.copy()
    for first, second in ": ", " a":
        server.table[ord(first), ord(second)] = 5
    server.table = mock_server.normalized(server.table)
    records = [{"q": "x:", "end": end} for end in "aab"]
    corpus = {"source": write_jsonl(tmp_path / "e.jsonl", records)}
    corpus["task"] = {"context": "{q}", "ending": "{end}"}
    assert ray_eval.run(job | {"corpora": corpus})["acc"].item() == pytest.approx(2 / 3)


def test_chats_samples_and_compare(bigram, job, tmp_path):
    turns = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": t}] for t in TEXTS]
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": one} for one in turns])
    many = write_jsonl(tmp_path / "many.jsonl", [letters(12, seed) for seed in range(600)])
    corpora = [{"source": chats, "messages_field": "messages"}, {"source": many, "precision": 0.1}]
    rows = ray_eval.run(job | {"models": [*job["models"], bigram.folder], "corpora": corpora})
    served, local = rows[:2], rows[2:]
    assert served["share_scored"][1] < 1
    for name in "nll", "tokens", "share_scored":
        assert served[name].to_list() == pytest.approx(local[name].to_list(), rel=1e-5)
    compared = ray_eval.compare(str(bigram.folder), job["models"][0], job["out"])
    assert compared["ppl_ratio"].to_list() == pytest.approx([1, 1], abs=1e-5)


def test_every_night_is_scored_and_compared_with_the_last(server, bigram, job):
    assert nll_of(job) == pytest.approx(sum(bigram.losses()))
    # Only a token that no probe holds gets worse, so that the probes cannot tell.
    server.table = bigram.table.copy()
    server.table[ord("g"), ord("g")] -= 20
    assert nll_of(job) == pytest.approx(sum(bigram.losses(server.table)))
    tables = ray_eval.open(job["out"])
    (change,) = tables.changes.filter(against="previous", is_overall=True).collect().to_dicts()
    assert change["is_regression"]
    assert (tables.results.collect().height, tables.latest.collect().height) == (2, 1)
    (row,) = ray_eval.compare(change["reference_id"], server.url, job["out"]).to_dicts()
    assert row["evaluation_id"] == change["evaluation_id"]


def test_what_a_swapped_model_finished_is_not_taken_for_last_night(server, bigram, job, tmp_path):
    job["corpora"].append(write_jsonl(tmp_path / "other.jsonl", [text[::-1] for text in TEXTS]))
    last_night = ray_eval.run(job)["evaluation_id"]
    server.requests.clear()
    swap_after(server, len(TEXTS) + 5, table=noisy(bigram.table, 1))
    ray_eval.run(job)
    changes = (
        ray_eval.open(job["out"]).changes.filter(against="previous", is_overall=True).collect()
    )
    assert sorted(changes["reference_id"]) == sorted(last_night)


def test_a_corpus_that_finished_is_scored_again_when_another_did_not(server, job, tmp_path):
    job["corpora"].append(write_jsonl(tmp_path / "other.jsonl", ["z" * 40]))
    server.before = lambda request: (
        Reply(400) if ord("z") in list(request.get("prompt", ())) else None
    )
    for nights in 1, 2:
        with pytest.raises(EvaluationError, match="status 400"):
            ray_eval.run(job)
        assert len(server.sent(longer_than=50)) == nights * len(TEXTS)


def swap_after(server, prompts, **changes):
    def before(_):
        if len(server.sent()) >= prompts:
            vars(server).update(changes)

    server.before = before


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("prompts", [10, len(TEXTS)])
def test_a_model_that_is_swapped_meanwhile_is_scored_afresh(server, bigram, job, prompts):
    other = noisy(bigram.table, 0.02)
    swap_after(server, prompts, table=other)
    assert nll_of(job) == pytest.approx(sum(bigram.losses(other)), rel=1e-9)
    assert ray_eval.open(job["out"]).results.collect().height == 1


def test_a_swap_to_another_name_is_followed(server, bigram, job):
    other = noisy(bigram.table, 0.5)
    swap_after(server, 10, table=other, models=[server.models[0] | {"id": "next"}])
    job["patience"] = 0
    assert nll_of(job) == pytest.approx(sum(bigram.losses(other)))


def test_a_model_that_is_there_only_after_a_break_is_noticed(server, bigram, job):
    """The first model is back before the shard ends."""
    other = noisy(bigram.table, 0.5)

    def before(_):
        sent = len(server.sent())
        server.table = other if 6 <= sent < 12 else bigram.table
        return Reply(0) if sent == 6 else None

    server.before = before
    job["models"] = {"source": server.url, "concurrency": 1}
    assert nll_of(job) == pytest.approx(sum(bigram.losses()), rel=1e-9)


def test_a_server_that_keeps_changing_gets_no_result(server, job):
    server.before = lambda _: vars(server).update(version=len(server.sent()) // 10 + 1)
    with pytest.raises(EvaluationError, match="model or version changed while the job ran"):
        ray_eval.run(job)
    assert ray_eval.open(job["out"]).results.collect().is_empty()


def test_rounding_that_varies_is_no_change(server, bigram, job):
    seeds = itertools.count()
    server.before = lambda _: vars(server).update(table=noisy(bigram.table, 0.02, next(seeds)))
    assert nll_of(job) == pytest.approx(sum(bigram.losses()), rel=1e-3)
    assert len(server.sent()) == len(TEXTS)


@pytest.mark.usefixtures("small_shards")
@pytest.mark.parametrize("noise", [0, 0.02])
def test_a_job_that_was_cut_off_goes_on_only_with_the_same_model(server, bigram, job, noise):
    server.before = lambda _: Reply(0) if len(server.sent()) > 15 else None
    with pytest.raises(EvaluationError, match="does not answer"):
        ray_eval.run(job | {"patience": 0})
    server.before = lambda _: None
    server.table = noisy(bigram.table, noise)
    server.requests.clear()
    assert nll_of(job) == pytest.approx(sum(bigram.losses(server.table)), rel=1e-9)
    assert (len(server.sent()) < len(TEXTS) - 8) == (noise == 0)


def test_served_model_chooses_and_names(server, job):
    server.models.append(server.models[0] | {"id": "other", "root": "x", "parent": "served"})
    with pytest.raises(InputError, match=r"several models.*other, served"):
        ray_eval.run(job)
    with pytest.raises(InputError, match=r"no model 'othre'. Did you mean 'other'"):
        ray_eval.run(job | {"models": {"source": server.url, "served_model": "othre"}})
    server.requests.clear()
    rows = ray_eval.run(job | {"models": {"source": server.url, "served_model": "other"}})
    assert rows["model"].item() == f"{server.url}#other"
    assert {request["model"] for request in server.requests if request} == {"other"}


@pytest.mark.parametrize("before", [lambda _: None, mock_server.without_extensions])
@pytest.mark.parametrize("is_named_by_job", [False, True])
def test_another_models_tokenizer_is_refused(server, job, tmp_path, before, is_named_by_job):
    server.before = before
    shuffled = tiny.byte_tokenizer("none", merges=[("r", "i")])  # whose 256 is the server's EOS
    wrong = tiny.save(tmp_path / "wrong", "llama", shuffled)
    server.models[0]["root"] = str(wrong)
    model = {"source": server.url, "tokenizer": wrong if is_named_by_job else None}
    with pytest.raises(InputError, match="has other token ids"):
        ray_eval.run(job | {"models": model})
    assert not server.sent(longer_than=100)


@pytest.mark.parametrize("root", ["/no/such/folder", "s3://bucket/model"])
def test_a_name_that_leads_nowhere_needs_a_tokenizer(server, bigram, job, root):
    server.models[0]["root"] = root
    with pytest.raises(InputError, match="--tokenizer"):
        ray_eval.run(job)
    job["models"] = {"source": server.url, "tokenizer": bigram.folder}
    assert nll_of(job) == pytest.approx(sum(bigram.losses()))


def test_a_server_that_is_down_fails_alone(bigram, job):
    with mock_server.listening(mock_server.MockServer(None, None)) as gone:
        pass
    with pytest.raises(EvaluationError, match="does not answer") as raised:
        ray_eval.run(job | {"models": [gone.url, *job["models"]]})
    assert raised.value.results["nll"].item() == pytest.approx(sum(bigram.losses()))


def test_the_flags_and_plan(server, bigram, job):
    flags = "--model", server.url, "--corpus", job["corpora"][0]["source"], "--concurrency", 1
    assert f"{len(bigram.losses()):,} tokens to score" in said(job["out"], "plan", *flags)
    assert not server.sent()
    ppl = math.exp(sum(bigram.losses()) / len(bigram.losses()))
    assert f"{ppl:.2f}" in said(job["out"], "run", *flags)
    assert server.most_at_once == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"confidence": True}, "which a server does not give"),
        ({"protocols": {"context": LIMIT + 1}}, f"a limit of {LIMIT} tokens"),
        ({"models": {"source": "http://127.0.0.1:1/v1", "dtype": "float16"}}, "dtype cannot be"),
        ({"models": "http://127.0.0.1:99999/v1"}, "host or port is not valid"),
        ({"models": {"source": "gpt2", "api_key_env": "KEY"}}, "goes with a server's URL"),
    ],
)
def test_what_a_server_cannot_do_is_refused(job, changes, message):
    with pytest.raises(InputError, match=message):
        ray_eval.run(job | changes)
