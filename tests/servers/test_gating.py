"""A URL is a candidate."""

import json
import math

import numpy as np
import polars as pl
import pytest

import ray_eval
from ray_eval import EvaluationError, InputError
from ray_eval.cli.flags import job_from_flags
from ray_eval.measures.divergence import kld
from ray_eval.stats.sampled_kld import LEAST_TOKENS, sampled_kld
from tests.servers.conftest import RECORDS, TEXTS
from tests.support import mock_server, tasks
from tests.support.corpora import letters, write_jsonl
from tests.support.mock_server import TOKENIZER, Reply, noisy, without_echo
from tests.support.pages import said

TOKENS = 2400


@pytest.fixture
def gate(job, bigram):
    def run(**keys):
        gate = {"reference": bigram.folder, "max_generated_tokens": TOKENS} | keys
        return ray_eval.gate(job | {"gate": gate}).to_dicts()

    return run


def verdicts(row):
    return {(one["domain"], one["measure"]): one["verdict"] for one in row["checks"]}


def table(job, name):
    return getattr(ray_eval.open(job["out"]), name).collect()


def test_each_measure_has_its_closed_form(server, bigram, job, gate):
    server.table = noisy(bigram.table, 0.4)
    (row,) = gate()
    rise = np.mean(bigram.losses(server.table)) - np.mean(bigram.losses())
    before = [token for text in TEXTS for token in TOKENIZER(text).input_ids[:-1]]
    agreeing = server.table.argmax(1)[before] == bigram.table.argmax(1)[before]
    assert row["ppl_ratio"] == pytest.approx(math.exp(rise), rel=1e-5)
    assert row["top1_agreement"] == pytest.approx(agreeing.mean())
    assert (row["kld"], row["kld_max"], row["verdict"]) == (None, None, "fail")
    assert verdicts(row)[None, "sampled_kld"] == "fail"

    tokens = table(job, "generated_tokens")
    assert TOKENS - 64 < len(tokens) == row["sampled_tokens"] <= TOKENS
    later = tokens.with_columns(before=pl.col("token_id").shift()).filter(pl.col("position") > 0)
    places = later["before"].to_numpy(), later["token_id"].to_numpy()
    assert later["nll"].to_numpy() == pytest.approx(-server.table[places])
    assert later["reference_nll"].to_numpy() == pytest.approx(-bigram.table[places], abs=1e-4)
    exact = (np.exp(server.table) * (server.table - bigram.table)).sum(1)[places[0]].mean()
    assert row["sampled_kld_low"] < exact < row["sampled_kld_high"] < 1.4 * exact


def test_prompts_are_the_corpus_up_to_a_scored_token(server, job, gate):
    server.before = without_echo
    gate()
    sent = {
        request["seed"]: request["prompt"] for request in server.requests if request.get("seed")
    }
    documents = {record["id"]: TOKENIZER(record["text"]).input_ids for record in RECORDS}
    firsts = table(job, "generated_tokens").filter(position=0)
    expected = [documents[name][:n] for name, n in firsts["document_id", "context"].rows()]
    assert sorted(sent.values()) == sorted(expected)
    assert firsts["document_id"].n_unique() > len(RECORDS) / 2


@pytest.mark.parametrize(
    ("limits", "verdict"),
    [
        ({}, "pass"),
        ({"each_domain": True, "max_generated_tokens": 3 * TOKENS}, "pass"),
        ({"max_ppl_ratio": 1.02}, "inconclusive"),
        ({"min_top1_agreement": 0.5}, "inconclusive"),
        ({"domains": {"a": {"max_ppl_ratio": 1.02}}}, "inconclusive"),
        ({"max_kld": None}, "inconclusive"),
        ({"max_generated_tokens": LEAST_TOKENS - 1}, "inconclusive"),
        ({"domains": {"a": {"max_kld": 0.05}}}, "inconclusive"),
    ],
)
def test_without_prompt_log_probs_only_what_was_measured_passes(server, job, gate, limits, verdict):
    server.before = without_echo
    (row,) = gate(**limits)
    assert (row["verdict"], row["ppl_ratio"], row["sampled_kld"] < 1e-8) == (verdict, None, True)
    assert table(job, "results").is_empty()  # so the reference did not score the corpus


@pytest.mark.parametrize("line", ["", "max_ppl_ratio: 1.02"])
def test_a_limit_stays_asked_for_or_not_through_a_file_and_flags(tmp_path, line):
    file = tmp_path / "job.yaml"
    file.write_text(
        f"models: m\ncorpora: {{source: c, domain_field: d}}\ngate:\n reference: r\n {line}"
    )
    gate = job_from_flags(file, max_kld=0.1, each_domain=True).gate
    for limits in gate, gate.domains["*"]:
        assert ("max_ppl_ratio" in limits.model_fields_set) == bool(line)
        assert (limits.max_ppl_ratio, limits.max_kld) == (1.02, 0.1)


@pytest.mark.parametrize(
    ("limits", "verdict"),
    [
        ({}, "inconclusive"),
        ({"max_kld": None}, "pass"),
        ({"max_kld": None, "min_top1_agreement": 0.5}, "inconclusive"),
    ],
)
def test_a_server_that_names_no_ids_has_only_a_perplexity_ratio(server, gate, limits, verdict):
    server.before = mock_server.without_extensions
    (row,) = gate(**limits)
    assert (row["verdict"], row["top1_agreement"], row["sampled_kld"]) == (verdict, None, None)
    assert row["ppl_ratio"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("before", "verdict"), [(lambda _: None, "pass"), (without_echo, "inconclusive")]
)
def test_a_limit_on_accuracy(server, job, gate, tmp_path, before, verdict):
    server.before = before
    job["corpora"] = write_jsonl(tmp_path / "quiz.jsonl", tasks.quiz(40))
    (row,) = gate(max_acc_drop=0.2)
    assert row["verdict"] == verdicts(row)[None, "acc_delta"] == verdict
    assert said(job["out"], "report").startswith("Wrote")


def top_k(logprobs):
    return np.where(logprobs >= np.sort(logprobs)[-40], logprobs, -np.inf)


@pytest.mark.parametrize("drawn_from", [top_k, lambda logprobs: logprobs / 0.7])
def test_a_sampler_that_overrides_the_request_is_named(server, gate, drawn_from):
    server.drawn_from = drawn_from
    with pytest.raises(EvaluationError, match="does not draw tokens as its log-probs say"):
        gate(max_generated_tokens=8192)


def test_generated_tokens_without_entries_are_not_dropped(server, gate):
    def after(request, answer):
        if request["max_tokens"] > 1:
            for values in answer["choices"][0]["logprobs"].values():
                del values[0]

    server.after = after
    with pytest.raises(EvaluationError, match="leaves out some tokens' log-probs"):
        gate()


def test_a_swap_while_it_generates_starts_afresh(server, bigram, job, gate):
    other = noisy(bigram.table, 0.4)
    server.before = lambda _: vars(server).update(table=other) if len(server.sent()) > 20 else None
    (row,) = gate()
    by_prompt = table(job, "generated_tokens").group_by("prompt").agg(pl.max("sampled_kld"))
    assert (row["verdict"], by_prompt["sampled_kld"].min() > 1e-6) == ("fail", True)


def test_a_gate_that_failed_leaves_no_generated_token_for_the_next(server, job, gate):
    server.drawn_from = lambda logprobs: logprobs / 0.5
    with pytest.raises(EvaluationError, match="does not draw"):
        gate()
    server.drawn_from = lambda logprobs: logprobs
    server.before = lambda request: (
        Reply(400) if request.get("echo") and len(request["prompt"]) > 50 else None
    )
    with pytest.raises(EvaluationError, match="status 400"):
        gate()
    assert table(job, "generated_tokens").is_empty()
    server.before = lambda _: None
    assert gate()[0]["verdict"] == "pass"


def test_a_server_that_never_draws_some_tokens_and_says_so_fails(server, bigram, gate):
    """Every token that it does draw is only a tenth likelier than for the reference."""
    ordered = np.sort(bigram.table)
    least = np.where(np.exp(ordered).cumsum(1) > 0.1, ordered, np.inf).min(1, keepdims=True)
    server.table = mock_server.normalized(np.where(bigram.table >= least, bigram.table, -500))
    server.before = without_echo
    (row,) = gate()
    assert (row["verdict"], row["sampled_kld"]) == ("fail", pytest.approx(-math.log(0.9), 0.03))


def test_a_restart_hides_no_failure_of_a_rescoring(server, bigram, job, gate, monkeypatch):
    job["models"] = [server.url, {"source": bigram.folder, "name": "copy"}]
    gate(max_generated_tokens=64)
    monkeypatch.setattr(kld, "score_against", lambda *_: [])
    server.requests.clear()
    server.before = lambda _: vars(server).update(version="2") if len(server.sent()) > 5 else None
    with pytest.raises(EvaluationError, match=r"^copy on .* failed") as raised:
        ray_eval.gate(
            job | {"gate": {"reference": bigram.folder, "max_generated_tokens": 64}}, rescore=True
        )
    assert raised.value.results["candidate"].to_list() == [server.url]


def test_a_reference_that_changes_is_scored_afresh(server, bigram, gate):
    server.before = without_echo
    with mock_server.listening(
        mock_server.MockServer(noisy(bigram.table, 1), bigram.folder)
    ) as old:
        old.before = lambda _: vars(old).update(table=bigram.table) if len(old.sent()) > 5 else None
        (row,) = gate(reference=old.url)
    assert (row["verdict"], row["sampled_kld"] < 1e-8) == ("pass", True)


def test_plan_sends_no_text_and_stores_only_the_likeliest_tokens(server, bigram, job):
    flags = "--reference", bigram.folder, "--candidate", server.url, "--engine", "torch", "--json"
    rows = json.loads(said(job["out"], "plan", *flags, "--corpus", job["corpora"][0]["source"]))
    assert rows[0]["bytes_to_store"] == 12 * len(bigram.losses()) + 4 * len(TEXTS)
    assert not server.sent()


def test_replicas_that_differ_a_little_do_not_pass_on_their_mean(server, bigram, job, gate):
    tables = [bigram.table, noisy(bigram.table, 0.07)]
    server.before = lambda _: vars(server).update(table=tables[len(server.requests) % 2])
    job["models"] = {"source": server.url, "concurrency": 1}
    (row,) = gate(max_kld=0.002, max_generated_tokens=8192)
    assert (row["verdict"], row["sampled_kld"] < 0.0015) == ("inconclusive", True)
    assert any("Gate each of its replicas" in note for note in row["notes"])


def test_files_and_servers_share_a_gate(server, bigram, job, gate, tmp_path):
    with mock_server.listening(mock_server.MockServer(noisy(bigram.table, 0.5), "")) as other:
        other.before = without_echo
        job["models"] = [other.url, server.url, {"source": bigram.folder, "name": "copy"}]
        rows = {row["candidate"]: row for row in gate()}
    assert {name: row["verdict"] for name, row in rows.items()} == {
        **{"copy": "pass", server.url: "pass"},
        other.url: "fail",
    }
    assert (rows["copy"]["kld"] < 1e-6, rows["copy"]["sampled_kld"]) == (True, None)
    assert (rows[server.url]["top1_agreement"], rows[other.url]["rank"]) == (1, 3)
    assert said(job["out"], "report").startswith("Wrote")


def test_an_old_server_can_be_the_reference(server, bigram, job, gate):
    with mock_server.listening(mock_server.MockServer(bigram.table, bigram.folder)) as old:
        server.table = noisy(bigram.table, 0.1)
        (row,) = gate(reference=old.url, max_kld=0.002)
        assert (row["verdict"], row["sampled_kld"]) == ("fail", pytest.approx(0.005, rel=0.2))
        job["models"] = bigram.folder
        with pytest.raises(InputError, match="hidden states, which a server does not give"):
            gate(reference=old.url)


def test_early_stop_ends_a_clear_failure(server, bigram, job, gate, tmp_path):
    server.table = noisy(bigram.table, 1)
    job["corpora"] = write_jsonl(tmp_path / "many.jsonl", [letters(12, n) for n in range(800)])
    (row,) = gate(early_stop=True, max_generated_tokens=256)
    assert (row["verdict"], row["share_scored"] < 0.5) == ("fail", True)


@pytest.fixture
def chats(job, tmp_path):
    plain = [
        [{"role": "user", "content": "q"}, {"role": "assistant", "content": t[:20]}] for t in TEXTS
    ]
    rare = [{"role": "system", "content": "be brief"}, *plain[0]]
    records = [{"id": f"c{n}", "messages": one} for n, one in enumerate([*plain * 3, rare])]
    job["corpora"] = {
        "source": write_jsonl(tmp_path / "chats.jsonl", records),
        "messages_field": "messages",
    }


@pytest.mark.usefixtures("chats")
def test_a_template_that_differs_in_a_rare_kind_of_chat_fails(server, job, gate, tmp_path):
    (row,) = gate()
    assert (row["verdict"], verdicts(row)[None, "chat_template"]) == ("pass", "pass")
    server.template = server.template.replace("m.role", "m.role | replace('system', '[x](y)')")
    (row,) = gate()
    assert (row["verdict"], verdicts(row)[None, "sampled_kld"]) == ("fail", "pass")
    assert row["template_fault"].startswith("In chat c72: At token 12, after '_start|>', ")
    assert (
        "the server has '[x](y)\\nb' (id 91) and the reference 'system\\nb' (id 115)"
        in row["template_fault"]
    )

    file = tmp_path / "job.yaml"
    file.write_text(json.dumps(job | {"gate": {"reference": row["reference"]}}, default=str))
    said(job["out"], "gate", file, "--max-generated-tokens", 64, "--markdown", tmp_path / "g.md")
    assert f"` {row['template_fault']} `" in (tmp_path / "g.md").read_text()


@pytest.mark.usefixtures("chats")
@pytest.mark.parametrize(
    ("status", "verdict"), [(400, "inconclusive"), (404, "inconclusive"), (200, "pass")]
)
def test_a_template_that_cannot_be_checked_is_said_to_be_so(server, job, gate, status, verdict):
    server.before = lambda request: Reply(status, {}) if "messages" in request else None
    job["patience"] = 0
    (row,) = gate()
    assert row["verdict"] == verdict
    assert any("template" in note and "checked" in note for note in row["notes"])


@pytest.mark.parametrize("before", [lambda _: None, without_echo])
def test_forget_leaves_none_of_its_text(server, job, gate, before):
    server.before = before
    gate(max_generated_tokens=64)
    said(job["out"], "forget", server.url)
    assert all(table(job, name).is_empty() for name in ("comparisons", "generated_tokens"))


@pytest.mark.parametrize("never_drawn", [0, 0.01])
def test_the_interval_covers_a_long_tail_and_allows_for_prompts(never_drawn):
    """Under the server a log ratio is normal, with a variance that each prompt draws."""
    draw = np.random.default_rng(0)
    prompts = np.repeat(np.arange(32), 64)
    truth = 0.04 / 2 - math.log(1 - never_drawn)
    estimates = []
    for _ in range(400):
        variance = 0.04 * draw.gamma(4, 1 / 4, 32)[prompts] * draw.gamma(0.3, 1 / 0.3, len(prompts))
        log_ratios = draw.normal(-variance / 2, variance**0.5) + math.log(1 - never_drawn)
        estimates.append(sampled_kld(prompts, log_ratios, np.zeros(len(prompts))))
    _, low, high = np.array(estimates).T
    assert np.mean((low <= truth) & (truth <= high)) >= 0.93
    assert np.mean(high <= truth) <= 0.05
