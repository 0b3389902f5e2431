"""Tasks through whole jobs on tiny models, against a plain Transformers loop."""

import json
import math

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.steps import workloads
from tests.support import runs, tasks, tiny, two_models
from tests.support.corpora import letters, write_jsonl
from tests.support.engines import Formula
from tests.support.faults import Script
from tests.support.pages import written

LIMIT = 96
QUIZ = tasks.quiz(40)
TOKENIZER = tiny.byte_tokenizer("eos")


def saved(folder, model, tokenizer=TOKENIZER):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def llama(seed=0):
    return tiny.model("llama", seed, max_position_embeddings=LIMIT)


@pytest.fixture
def job(tmp_path):
    where = {"engine": "torch", "device": "cpu", "executor": "local", "out": tmp_path / "out"}
    corpora = [write_jsonl(tmp_path / "quiz.jsonl", QUIZ)]
    return {"models": [saved(tmp_path / "p", llama())], "corpora": corpora, "threads": 1, **where}


def choices_of(job, row):
    return ray_eval.open(job["out"]).choices.filter(evaluation_id=row["evaluation_id"]).collect()


def command(job, *words):
    ended = CliRunner().invoke(app, [*map(str, words), "--out", str(job["out"])])
    assert ended.exception is None or isinstance(ended.exception, SystemExit), ended.exception
    return ended


@pytest.mark.parametrize("specials", ["eos", "adds-bos"])
@pytest.mark.parametrize("shots", [0, 5])
def test_every_measure_follows_from_a_plain_loop(job, tmp_path, specials, shots):
    # Its merges cross the cut between prompt and ending, and one prompt ends in whitespace.
    tokenizer = tiny.byte_tokenizer(specials, merges=[(":", "Ġ"), ("Ġ", "a")])
    model = tiny.model("llama", max_position_embeddings=LIMIT, vocab_size=260)
    records = [*QUIZ, *({"context": c, "choices": ["é", "ab"], "answer": 0} for c in ("x \n", ""))]
    examples = tasks.quiz(5, seed=1)
    before = "".join(f"{e['context']} {e['choices'][e['answer']]}\n\n" for e in examples[:shots])
    corpus = {"source": write_jsonl(tmp_path / "t.jsonl", records), "shots": shots}
    corpus |= {"shots_from": write_jsonl(tmp_path / "dev.jsonl", examples)}
    with runs.using():
        job |= {"models": saved(tmp_path / "m", model, tokenizer), "corpora": corpus}
        (row,) = ray_eval.run(job).to_dicts()

    sums = tasks.log_probs(model, tokenizer, records, LIMIT, before)
    assert choices_of(job, row)["log_prob"].to_list() == pytest.approx(
        np.concatenate(sums), abs=1e-4
    )
    by_char = [s / [len(c) for c in r["choices"]] for s, r in zip(sums, records, strict=True)]
    own = np.array([s[r["answer"]] for s, r in zip(sums, records, strict=True)])
    prompts = [before + r["context"] for r in records]
    size = sum(len(p) - len(p.rstrip()) for p in prompts)
    size += sum(len(f" {r['choices'][r['answer']]}".encode()) for r in records)
    expected = {
        "acc": tasks.are_right(sums, records).mean(),
        "acc_norm": tasks.are_right(by_char, records).mean(),
        "answer_bpb": -own.sum() / math.log(2) / size,
        "answer_share": np.mean(np.exp(own) / [np.exp(s).sum() for s in sums]),
        "answer_ppl": math.exp(-own.mean()),
        "chance": (40 / 3 + 1) / 42,
        "questions": 42,
        "shots": shots,
    }
    (stored,) = ray_eval.open(job["out"]).tasks.collect().to_dicts()
    for found in row, stored:
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        for name in "acc", "acc_norm", "answer_bpb", "answer_share":
            assert found[f"{name}_low"] < found[name] < found[f"{name}_high"]
    assert row["bpb"] == pytest.approx(expected["answer_bpb"], rel=1e-4)
    assert bool(row["questions_truncated"]) == bool(shots)


def test_several_contexts_and_an_ending_that_must_be_written(job, tmp_path):
    model, prompts = llama(), [record["context"] for record in QUIZ[:20]]
    tokenizer = tiny.byte_tokenizer("eos", merges=[("Ġ", "x")])
    model.lm_head.weight.data[256] *= 20  # so that " x" comes first about half of the time
    lone = [{"context": prompt, "ending": "x"} for prompt in prompts]
    several = [{"contexts": [p, p[:-1] + "z"], "ending": "abc", "answer": "A"} for p in prompts]
    files = [write_jsonl(tmp_path / f"{n}.jsonl", one) for n, one in enumerate([lone, several])]
    job |= {"models": saved(tmp_path / "m", model, tokenizer), "corpora": files}
    of_lone, of_several = ray_eval.run(job).to_dicts()
    sums, are_greedy = zip(
        *(tasks.log_prob(model, tokenizer, p, "x", LIMIT) for p in prompts), strict=True
    )
    assert 0 < sum(are_greedy) < 20
    assert choices_of(job, of_lone)["is_picked"].to_list() == list(are_greedy)
    assert (of_lone["acc"], of_lone["chance"]) == (np.mean(are_greedy), 0)
    assert of_lone["answer_ppl"] == pytest.approx(math.exp(-np.mean(sums)), rel=1e-4)
    pairs = [
        tasks.log_prob(model, tokenizer, c, "abc", LIMIT)[0] for r in several for c in r["contexts"]
    ]
    assert choices_of(job, of_several)["log_prob"].to_list() == pytest.approx(pairs, abs=1e-3)


def test_a_token_that_spans_the_join_has_its_question_tokenized_apart(job, tmp_path):
    tokenizer = tiny.byte_tokenizer("eos")
    tokenizer.add_tokens([": C"])
    model = tiny.model("llama", max_position_embeddings=LIMIT, vocab_size=260)
    record = {"context": "Reply:", "choices": ["A", "C"], "answer": "C"}
    job["corpora"] = write_jsonl(tmp_path / "t.jsonl", [record])
    (row,) = ray_eval.run(job | {"models": saved(tmp_path / "m", model, tokenizer)}).to_dicts()
    plain = tiny.byte_tokenizer("eos")
    (sums,) = tasks.log_probs(model, plain, [record], LIMIT)
    assert choices_of(job, row)["log_prob"].to_list() == pytest.approx(sums, abs=1e-4)
    assert row["answer_bpb"] == pytest.approx(-sums[1] / math.log(2) / len(" C"), rel=1e-4)


def test_text_and_tasks_share_a_job_and_a_load_and_the_text_keeps_its_bits(
    job, tmp_path, monkeypatch
):
    text = write_jsonl(tmp_path / "text.jsonl", [letters(n) for n in range(90, 100)])
    job |= {"protocols": ["sliding", "packed"], "confidence": True, "baselines": True}
    alone = ray_eval.run(job | {"corpora": text, "out": tmp_path / "alone"})
    monkeypatch.setattr(workloads, "load_engine", script := Script(tmp_path / "log", is_real=True))
    rows = ray_eval.run(job | {"corpora": [text, *job["corpora"]]})
    assert rows["protocol"].to_list() == ["sliding", "packed", "task"]
    assert rows[:2]["evaluation_id", "nll"].equals(alone["evaluation_id", "nll"])
    assert rows["acc"].is_null().to_list() == [True, True, False]
    assert len(script.events("load")) == 1


def test_a_task_that_grows_reuses_only_questions_whose_choices_are_the_same(job, tmp_path):
    ray_eval.run(job)
    records = [
        QUIZ[0] | {"choices": [*QUIZ[0]["choices"], "new"]},
        *QUIZ[:0:-1],
        *tasks.quiz(1, seed=5),
    ]
    write_jsonl(job["corpora"][0], records)
    (row,) = ray_eval.run(job).to_dicts()
    sums = np.concatenate(tasks.log_probs(llama(), TOKENIZER, records, LIMIT))
    assert choices_of(job, row)["log_prob"].to_list() == pytest.approx(sums, abs=1e-4)
    assert ray_eval.open(job["out"]).runs.sort("started_at").collect()["tokens"][-1] == 2 * 4


def test_a_choice_longer_than_the_context_names_its_record(job):
    write_jsonl(job["corpora"][0], [*QUIZ[:3], QUIZ[3] | {"choices": ["a", "b" * LIMIT]}])
    with pytest.raises(ray_eval.InputError, match=r"quiz.jsonl, line 4: a choice has 97 tokens"):
        ray_eval.run(job)


def test_shots_without_a_task_are_refused(job):
    with pytest.raises(ray_eval.InputError, match="no corpus is one"):
        ray_eval.run(job | {"corpora": {"source": ["abc"], "shots": 2}})


@pytest.fixture
def pair(job, tmp_path):
    """A model that has every answer right, and a damaged copy."""
    p, q = llama(), two_models.nudged(llama(), by=0.15)
    same_length = [
        r | {"choices": [c[:2].ljust(2, "k") + e for c, e in zip(r["choices"], "xyz", strict=True)]}
        for r in tasks.quiz(60)
    ]
    sums = tasks.log_probs(p, TOKENIZER, same_length, LIMIT)
    records = [
        r | {"answer": int(s.argmax() if n > 9 else s.argmin())}
        for n, (r, s) in enumerate(zip(same_length, sums, strict=True))
    ]
    write_jsonl(job["corpora"][0], [r | {"kind": "ab"[n % 2]} for n, r in enumerate(records)])
    job["corpora"] = {"source": job["corpora"][0], "domain_field": "kind"}
    job["models"].append(saved(tmp_path / "q", q))
    theirs, ours = (
        tasks.are_right(tasks.log_probs(m, TOKENIZER, records, LIMIT), records) for m in (p, q)
    )
    lost, gained = theirs & ~ours, ours & ~theirs
    assert lost.sum() > 15 > gained.sum() > 0
    expected = {"flipped_to_wrong": lost.sum(), "flipped_to_right": gained.sum()}
    return expected | {"acc_delta": pytest.approx(ours.mean() - theirs.mean())}, lost


def test_compare_regressions_and_the_leaderboard_pair_by_question(job, pair):
    (expected, lost), names = pair, list(map(str, job["models"]))
    ray_eval.run(
        job | {"models": [{"source": m, "series": "s", "step": n} for n, m in enumerate(names)]}
    )
    (row,) = ray_eval.compare(*names, job["out"]).to_dicts()
    opened = ray_eval.open(job["out"])
    (change,) = opened.changes.filter("is_overall", against="previous").collect().to_dicts()
    for found in row, change:
        assert {name: found[name] for name in expected} == expected
    assert change["is_regression"]
    wrong = {one["document_id"] for one in row["flipped"] if not one["is_right"]}
    assert wrong == {f"q{n}" for n in np.flatnonzero(lost)}
    assert opened.leaderboard.collect()["model", "rank", "acc"].rows() == [
        (names[0], 1, pytest.approx(50 / 60)),
        (names[1], 2, row["acc"]),
    ]
    assert opened.task_domains.collect()["questions"].to_list() == [30] * 4
    assert "Questions that it now gets wrong" in written(job["out"]).read_text()
    told = f"{expected['flipped_to_right']} answers became right, and {lost.sum()} wrong"
    assert told in " ".join(command(job, "compare", *names).stdout.split())
    assert "now wrong" in (job["out"] / "summary.md").read_text()


def test_a_step_is_compared_with_the_most_accurate_one_too(job, tmp_path):
    """Its loss falls at each step, while it puts the wrong choice first more and more often."""
    records = [{"context": chr(48 + n), "choices": ["a", "b"], "answer": 0} for n in range(60)]
    job["corpora"] = write_jsonl(tmp_path / "t.jsonl", records)
    for step in range(3):

        def loss(ids, step=step):
            is_preferred = (ids[-1] == ord("b")) == (ids[0] - 48 < 6 * step)
            return np.full(len(ids) - 1, 5 - step - 0.1 * is_preferred)

        model = {"source": saved(tmp_path / str(step), llama(step)), "series": "s", "step": step}
        with runs.using(Formula(loss)):
            ray_eval.run(job | {"models": model})
    changes = ray_eval.open(job["out"]).changes.filter(step=2, is_regression=True).collect()
    assert ("best", 12) in changes["against", "flipped_to_wrong"].rows()


def test_a_gate_limits_the_drop_in_accuracy(job, pair):
    (expected, _), (p, _) = pair, job["models"]
    limits = {"reference": p, "max_ppl_ratio": None, "max_kld": None, "max_acc_drop": 0.05}
    same, damaged = ray_eval.gate(job | {"gate": limits}).to_dicts()
    assert (same["verdict"], same["acc_delta"], damaged["verdict"]) == ("pass", 0, "fail")
    assert {name: damaged[name] for name in expected} == expected
    flags = "--corpus", job["corpora"]["source"], "--engine=torch", "--max-acc-drop=0.01"
    ended = command(job, "gate", "--reference", p, "--candidate", p, *flags)
    assert (ended.exit_code, "≥ -1.00 points" in ended.stdout) == (4, True)
    page = written(job["out"]).read_text()
    assert f"The accuracy change overall, {100 * damaged['acc_delta']:+.2f} points" in page
    assert "Questions that it now gets wrong" in page


def test_a_precision_is_of_the_accuracy(job, tmp_path):
    write_jsonl(job["corpora"][0], tasks.quiz(1500))
    (sample,) = ray_eval.run(
        job | {"corpora": {"source": job["corpora"][0], "precision": 0.06}}
    ).to_dicts()
    (whole,) = ray_eval.run(job).to_dicts()
    assert 150 < sample["questions"] < 750
    assert abs(sample["acc"] - whole["acc"]) < 0.06
    assert sample["acc_low"] < whole["acc"] < sample["acc_high"]
    assert sample["answer_bpb"] == sample["bpb"]
    (row,) = ray_eval.compare(
        sample["evaluation_id"], whole["evaluation_id"], job["out"]
    ).to_dicts()
    assert (row["acc"], row["flipped"]) == (pytest.approx(sample["acc"]), [])


def test_the_evaluator_and_the_command_give_a_tasks_measures(job):
    right = tasks.are_right(tasks.log_probs(llama(), TOKENIZER, QUIZ, LIMIT), QUIZ).mean()
    assert ray_eval.Evaluator({"source": QUIZ}, TOKENIZER)(llama())["acc"].to_list() == [right]
    flags = "--model", *job["models"], "--corpus", *job["corpora"], "--engine=torch"
    assert json.loads(command(job, "run", *flags, "--json").stdout)[0]["acc"] == right
    assert "every corpus" in command(job, "run", *flags, "--corpus=c4", "--task=piqa").stderr
    assert f"{right:.2%}" in command(job, "show").stdout
    assert pl.read_parquet(job["out"] / "tasks/**/*.parquet")["acc"].to_list() == [right]
