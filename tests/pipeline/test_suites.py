"""Suites and recipes through whole jobs and the Evaluator, on tiny models."""

import json
import math
import shutil

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats

import ray_eval
from ray_eval.cli.flags import job_from_flags
from tests.report.test_trackers import in_tensorboard
from tests.support import reference, tasks, tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.pages import said, written
from tests.support.recipes import by_hand, check_estimate

TOKENIZER = tiny.byte_tokenizer("eos")
QUIZZES = {
    # Choices of about one length, or every random model would pick the shortest.
    name: [one | {"choices": choices} for one in tasks.quiz(count, len(choices), seed=count)]
    for name, count, choices in [("two", 24, ["ab", "cd"]), ("four", 16, ["a", "b", "cd", "ef"])]
}
FLIPS = [1 / 24 / 0.5, 1 / 16 / 0.75]  # what one answer adds to each one's score
TEXTS = {
    name: [letters(40)[n : n + length] for n in range(10)]
    for name, length in {"short": 12, "long": 25}.items()
}
SEEDS = {"a-seed1": 1, "a-seed2": 2, "b-seed1": 3, "b-seed2": 4}
HOW = {"engine": "torch", "device": "cpu", "executor": "local", "threads": 1}


def above_chance(seed, name, is_normalized=False):
    """Each question's part in the score, by a plain loop."""
    quiz = QUIZZES[name]
    sums = tasks.log_probs(tiny.model("llama", seed), TOKENIZER, quiz, tiny.LIMIT)
    if is_normalized:
        sums = [own / list(map(len, q["choices"])) for own, q in zip(sums, quiz, strict=True)]
    chance = 1 / len(quiz[0]["choices"])
    return (tasks.are_right(sums, quiz) - chance) / (1 - chance)


def bits_per_byte(model, name):
    """Of each document, by a plain loop."""
    windows = (reference.windows("sliding", [text], TOKENIZER, tiny.LIMIT) for text in TEXTS[name])
    nats = [sum(reference.losses(model, own)) for own in windows]
    return np.array(nats) / len(TEXTS[name][0]) / math.log(2)


def corpora_in(folder, *names):
    records = QUIZZES | TEXTS
    return [write_jsonl(folder / f"{name}.jsonl", records[name]) for name in names or records]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suites")
    models = [
        {"source": tiny.save(folder / name, "llama", seed=seed), "name": name}
        for name, seed in SEEDS.items()
    ]
    job = HOW | {"out": folder / "out"}
    partial = {"source": tiny.save(folder / "partial", "llama", seed=9), "name": "partial"}
    ray_eval.run(job | {"models": partial, "corpora": corpora_in(folder, "two")})
    suites = {
        "prose": ["short.jsonl", "long.jsonl"],
        "norm": {"corpora": ["four.jsonl"], "acc_norm": True},
    }
    ray_eval.run(job | {"models": models, "corpora": corpora_in(folder), "suites": suites})
    return folder / "out"


def test_a_score_is_the_mean_over_the_members(out):
    rows = {(r["model"], r["suite"]): r for r in ray_eval.open(out).suites.collect().to_dicts()}
    results = ray_eval.open(out).results.collect()
    for name, seed in SEEDS.items():
        model = tiny.model("llama", seed)
        expected = {
            "tasks": np.mean([above_chance(seed, quiz).mean() for quiz in QUIZZES]),
            "norm": above_chance(seed, "four", is_normalized=True).mean(),
            "prose": np.mean([bits_per_byte(model, text).mean() for text in TEXTS]),
        }
        assert {s: rows[name, s]["score"] for s in expected} == pytest.approx(expected, abs=1e-5)
        errors = [stats.sem(bits_per_byte(model, text)) for text in TEXTS]
        margin = stats.t.ppf(0.975, 9) * math.hypot(*errors) / 2
        check_estimate(
            rows[name, "prose"], "score", expected["prose"] + margin * np.r_[0, -1, 1], 1e-4
        )
        own = results.filter(model=name, corpus="four.jsonl").row(0, named=True)
        assert rows[name, "norm"]["score_low"] == pytest.approx((own["acc_norm_low"] - 0.25) / 0.75)

    partial = rows["partial", "tasks"]
    assert (partial["score"], partial["rank"], partial["missing"]) == (None, None, ["four.jsonl"])


def test_recipes_are_compared_on_tasks_and_suites(out):
    rows = {row["corpus"]: row for row in ray_eval.compare("a", "b", out).to_dicts()}
    assert list(rows)[4:] == ["norm", "prose", "tasks"]

    def sides(measure):
        scores = np.array([measure(seed) for seed in SEEDS.values()])
        return scores[:2], scores[2:]

    on_tasks = [sides(lambda seed, name=name: above_chance(seed, name)) for name in QUIZZES]
    ends, p, run_share = by_hand(*on_tasks, flips=FLIPS)
    check_estimate(rows["tasks"], "score_delta", ends)
    assert (rows["tasks"]["p_value"], rows["tasks"]["run_share"]) == pytest.approx((p, run_share))
    ends, p, _ = by_hand(on_tasks[0], flips=FLIPS[:1])
    check_estimate(rows["two.jsonl"], "acc_delta", ends / 2)
    assert rows["two.jsonl"]["acc_p_value"] == pytest.approx(p)
    normalized = sides(lambda seed: above_chance(seed, "four", is_normalized=True))
    check_estimate(rows["norm"], "score_delta", by_hand(normalized, flips=FLIPS[1:])[0])
    on_text = [sides(lambda s, n=name: bits_per_byte(tiny.model("llama", s), n)) for name in TEXTS]
    check_estimate(rows["prose"], "score_delta", by_hand(*on_text)[0], 1e-4)


def test_two_models_are_compared_on_the_suites_that_both_have(out):
    row = ray_eval.compare("a-seed1", "b-seed1", out).filter(suite="tasks").row(0, named=True)
    changes = [above_chance(3, name) - above_chance(1, name) for name in QUIZZES]
    assert row["score_delta"] == pytest.approx(np.mean([one.mean() for one in changes]))
    # Each task gets one more flip each way.
    variances = (np.square([stats.sem(one) for one in changes]) + 2 * np.square(FLIPS)) / 4
    freedom = variances.sum() ** 2 / (variances**2 / [len(one) - 1 for one in changes]).sum()
    margin = stats.t.ppf(0.975, freedom) * variances.sum() ** 0.5
    assert row["score_delta_high"] - row["score_delta"] == pytest.approx(margin)
    assert "It speaks of these two checkpoints" in said(out, "compare", "a-seed1", "b-seed1")
    assert ray_eval.compare("a-seed1", "partial", out)["corpus"].to_list() == ["two.jsonl"]


def test_the_findings_begin_with_the_suites(out):
    printed = said(out, "show")
    assert printed.startswith("On the suite norm, none is clearly best. The first is the recipe")
    assert "rank recipe score runs SD of runs two.jsonl four.jsonl" in printed
    assert "No score, for lack of a member: partial." in printed


@pytest.mark.parametrize(
    ("suites", "message"),
    [
        ({"s": ["two.jsonl", "short.jsonl"]}, "mixes the task two.jsonl with the text short.jsonl"),
        ({"s": ["tow.jsonl"]}, "which the job lacks. Did you mean 'two.jsonl'"),
        ({"s": ["two.jsonl", "two.jsonl"]}, "one corpus twice"),
        ({"s": []}, "suites.s.corpora: expected one or more"),
        ({"two.jsonl": ["four.jsonl"]}, "both a suite and a corpus"),
        ({"s": {"corpora": ["long.jsonl"], "acc_norm": True}}, "holds text"),
        ({"s": {"corpora": ["two.jsonl"], "acc_norm": ["four.jsonl"]}}, "not in the suite"),
    ],
)
def test_a_wrong_suite_is_refused_before_any_model_is_read(suites, message, tmp_path):
    job = {"models": tmp_path / "absent", "corpora": corpora_in(tmp_path), "out": tmp_path / "out"}
    with pytest.raises(ray_eval.InputError, match=message):
        ray_eval.run(job | {"suites": suites})


def sharpened(by):
    """A random model does the worse, the surer it is of itself."""
    model = tiny.model("llama")
    model.lm_head.weight.data *= by
    return model


def test_a_suite_is_watched_and_tracked(tmp_path):
    out = tmp_path / "out"
    job = HOW | {"out": out, "corpora": corpora_in(tmp_path, *TEXTS), "track": "tensorboard"}
    job["models"] = {"source": tmp_path / "step-*", "name": "run", "recipe": "mine"}
    job["suites"] = {"prose": ["short.jsonl", "long.jsonl"]}
    scores = []
    for step, sharpness in enumerate([0.5, 1, 1.001]):
        sharpened(sharpness).save_pretrained(tmp_path / f"step-{step}")
        TOKENIZER.save_pretrained(tmp_path / f"step-{step}")
        scores.append(np.mean([bits_per_byte(sharpened(sharpness), name) for name in TEXTS]))
        ray_eval.run(job)
    assert "the suite prose" in (out / "summary.md").read_text()

    store = ray_eval.open(out)
    changes = store.changes.filter(suite="prose").collect()
    assert set(changes["step", "against", "is_regression"].rows()) == {
        (1, "previous", True),
        (1, "best", True),
        (2, "previous", False),
        (2, "best", True),
    }
    ratio = changes.filter(step=2, against="best")["ppl_ratio"].item()
    assert ratio == pytest.approx(2 ** (scores[2] - scores[0]), rel=1e-4)
    verdicts = store.outcomes.filter(corpus="prose").sort("model").collect()
    assert verdicts["model", "verdict"].rows() == [
        ("run/step-0", "first of its series"),
        ("run/step-1", "regressed"),
        ("run/step-2", "regressed"),
    ]
    curve = in_tensorboard(tmp_path)["run/step-*"]["prose/sliding-32-16/score"]
    assert [value for _, value in curve] == pytest.approx(scores, rel=1e-4)

    # Neither a second run nor more text reports it again, and a job without `recipe` keeps it.
    del job["models"]["recipe"]
    ray_eval.run(job)
    write_jsonl(tmp_path / "long.jsonl", [*TEXTS["long"], letters(20)])
    ray_eval.run(job)
    store = ray_eval.open(out)
    assert store.changes.filter("is_regression", suite="prose").collect().height == 3
    assert set(store.latest.collect()["recipe"]) == {"mine"}

    # A recipe that is corrected takes along the steps that have been deleted since.
    shutil.rmtree(tmp_path / "step-0")
    write_jsonl(tmp_path / "long.jsonl", [*TEXTS["long"], letters(20), letters(21)])
    ray_eval.run(job | {"models": job["models"] | {"recipe": "ours"}})
    assert set(ray_eval.open(out).latest.collect()["recipe"]) == {"ours"}
    assert ray_eval.compare("run/step-0", "run/step-1", out)["suite"].to_list()[-1] == "prose"

    said(out, "forget", "run/step-0")
    assert "run/step-0" not in ray_eval.open(out).changes.collect()["reference"]
    ray_eval.run(job | {"suites": {"renamed": job["suites"]["prose"]}})
    assert "prose" in ray_eval.open(out).changes.collect()["suite"]
    assert said(out, "forget", "prose").startswith("Removed the suite")
    assert set(ray_eval.open(out).suites.collect()["suite"]) == {"renamed"}
    assert "prose" not in ray_eval.open(out).changes.collect()["suite"]


class Knowing(torch.nn.Module):
    """Is sure of " y" after any question that begins with a letter before this one."""

    def __init__(self, before):
        super().__init__()
        self.before = before

    def forward(self, ids):
        letter = torch.where((ids >= 97) & (ids < 120), ids, 0).cummax(1).values
        logits = torch.zeros(*ids.shape, 257)
        logits[..., ord("y")] = torch.where(letter < ord(self.before), 1e-3, -1e-3)
        return logits


def test_a_drop_that_no_task_shows_alone_is_a_regression_of_their_suite(tmp_path):
    def quiz(name):
        questions = [
            {"context": f"{c}{name}", "choices": ["y", "z"], "answer": 0} for c in "abcdefghij"
        ]
        return write_jsonl(tmp_path / f"{name}.jsonl", questions)

    watch = {"fail_on_regression": True, "baseline": "training/step-0"}
    protocol = {"name": "sliding", "context": 8}
    corpora = [quiz(name) for name in "1234"]
    evaluator = ray_eval.Evaluator(corpora, TOKENIZER, protocol, out=tmp_path / "out", watch=watch)
    evaluator(Knowing("k"), 0)
    with pytest.raises(ray_eval.EvaluationError, match=r"the suite tasks.* score fell by 0.8000"):
        evaluator(Knowing("g"), 1)
    regressions = ray_eval.open(tmp_path / "out").changes.filter("is_regression").collect()
    assert set(regressions["suite", "against"].rows()) == {
        ("tasks", against) for against in ("previous", "best", "baseline")
    }
    assert "the suite tasks · task" in written(tmp_path / "out").read_text()


def test_a_suite_that_was_never_compared_is_forgotten_with_its_verdict(tmp_path, llama):
    out = tmp_path / "out"
    job = HOW | {"out": out, "corpora": corpora_in(tmp_path, *TEXTS)}
    job["models"] = {"source": llama, "series": "run", "step": 1}
    ray_eval.run(job | {"suites": {"prose": ["short.jsonl", "long.jsonl"]}})
    assert "prose" in ray_eval.open(out).outcomes.collect()["corpus"]
    said(out, "forget", "prose")
    assert set(ray_eval.open(out).outcomes.collect()["corpus"]) == {"short.jsonl", "long.jsonl"}


def test_a_suite_whose_baseline_lacks_a_member_is_not_compared(tmp_path, llama, gpt2):
    job = HOW | {"out": tmp_path / "out", "protocols": {"context": 16}}
    base = {"source": gpt2, "name": "base"}
    ray_eval.run(job | {"models": base, "corpora": corpora_in(tmp_path, "short")})
    job |= {"models": llama, "corpora": corpora_in(tmp_path, *TEXTS), "watch": {"baseline": "base"}}
    ray_eval.run(job | {"suites": {"prose": ["short.jsonl", "long.jsonl"]}})
    outcomes = ray_eval.open(tmp_path / "out").outcomes.filter(corpus="prose").collect()
    assert outcomes["verdict"].to_list() == ["not compared"]


def test_a_protocol_that_cuts_only_one_member_short_still_gives_a_score(tmp_path, llama):
    job = HOW | {"out": tmp_path / "out", "models": llama, "corpora": corpora_in(tmp_path, *TEXTS)}
    job |= {"protocols": {"name": "single-pass", "context": 16}}
    results = ray_eval.run(job | {"suites": {"prose": ["short.jsonl", "long.jsonl"]}})
    score = ray_eval.open(tmp_path / "out").suites.collect()["score"].item()
    assert score == pytest.approx(results["bpb"].mean())


def test_a_job_of_one_run_is_ranked_among_the_stores_recipes(out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "out")
    models = {"source": out.parent / "a-seed1", "name": "a-seed1"}
    job = HOW | {"out": copy, "corpora": corpora_in(out.parent, "long")}
    ray_eval.run(job | {"models": models})
    assert "over 2 runs" in (copy / "summary.md").read_text()
    ray_eval.run(job | {"models": models | {"name": "other/step-7"}})
    assert "` other/step-7 ` has" in (copy / "summary.md").read_text()


def test_the_flag_for_corpora_keeps_only_the_suites_that_it_can(tmp_path):
    job = {
        "models": "m",
        "corpora": ["a", "b", "c"],
        "suites": {"ab": ["a", "b"], "bc": ["b", "c"]},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert list(job_from_flags(tmp_path / "job.yaml").suites) == ["ab", "bc"]
    assert list(job_from_flags(tmp_path / "job.yaml", corpus=["a", "data/b"]).suites) == ["ab"]


def test_the_evaluator_takes_a_recipe_tags_and_suites(tmp_path):
    keys = {"out": tmp_path / "out", "recipe": "mine", "tags": "small"}
    keys |= {"suites": {"prose": ["short.jsonl", "long.jsonl"]}}
    for sharpnesses in [1, 0.5, 0.7, 0.701], [1.1]:
        evaluator = ray_eval.Evaluator(corpora_in(tmp_path), TOKENIZER, **keys)
        for step, sharpness in enumerate(sharpnesses):
            rows = evaluator(sharpened(sharpness), step)
    assert set(rows.select("series", "recipe", pl.col("tags").list.first()).rows()) == {
        ("training-2", "mine", "small")
    }
    store = ray_eval.open(tmp_path / "out")
    assert store.suites.collect()["suite"].value_counts()["count"].to_list() == [5, 5]
    best = store.changes.filter(suite="prose", step=3, against="best").collect()
    assert best["reference", "is_regression"].rows() == [("training/step-1", True)]
