"""A task's own metrics in comparisons, gates, samples and the Evaluator."""

import numpy as np
import pytest
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_eval
from ray_eval.measures.divergence.verdicts import accuracy_checks
from ray_eval.spec.job import Gate
from ray_eval.stats.metrics import change_of
from ray_eval.store.records import Comparison, Interval, PairedAnswers, PairedMetric
from tests.lm_eval_tasks.conftest import (
    CONTEXT,
    job_of,
    listing,
    rows,
    save_model,
    write_task,
    write_yaml,
)
from tests.support import tasks
from tests.support.corpora import write_jsonl
from tests.support.pages import written

# Its choices are equally long, so that the model decides which one wins.
QUIZ = [one | {"choices": list("xyz")} for one in tasks.quiz(24)]
CODE = """
import numpy as np

def share(doc, results):
    odds = np.exp([log_prob for log_prob, _ in results])
    return odds[doc["answer"]] / odds.sum()

def as_accuracy(doc, results):
    return dict(acc=share(doc, results))

def as_error(doc, results):
    return dict(error=10 * (1 - share(doc, results)), worst=share(doc, results))

def least(items):
    return min(items)
"""
OF_ERROR = {
    "process_results": "utils.as_error",
    "doc_to_target": 0,  # as tasks with their own metrics often have it
    "metric_list": listing("error", higher_is_better=False)
    + listing("worst", aggregation="utils.least"),
}


def log_probs_of(folder, records=QUIZ):
    loaded = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return np.array(tasks.log_probs(*loaded, records, CONTEXT))


def shares_of(folder, records=QUIZ):
    odds = np.exp(log_probs_of(folder, records))
    return odds[range(len(records)), [one["answer"] for one in records]] / odds.sum(1)


def ends(row, name):
    return [row[name + end] for end in ("", "_low", "_high")]


def t_interval(values):
    return [values.mean(), *stats.ttest_1samp(values, 0).confidence_interval()]


@pytest.fixture(scope="module")
def gated(tmp_path_factory, model, other):
    folder = tmp_path_factory.mktemp("gated")
    as_accuracy = {"process_results": "utils.as_accuracy", "metric_list": listing("acc")}
    write_task(folder, "shares", QUIZ, CODE, **as_accuracy)
    write_task(folder, "errors", QUIZ, **OF_ERROR)
    source = write_yaml(folder, "both", {"group": "both", "task": ["shares", "errors"]})
    gate = {"reference": model, "max_acc_drop": 0.01, "max_kld": None, "max_ppl_ratio": None}
    twin = {"source": model, "name": "twin", "dtype": "float32"}
    out = folder / "out"
    return out, ray_eval.gate(job_of([other, twin], source, out, gate=gate))


def test_a_mean_has_an_interval_and_any_other_metric_has_none(gated, model):
    shares = shares_of(model)
    (result,) = rows(gated[0], "results", corpus="errors", model=str(model)).to_dicts()
    error, worst = result["metrics"]
    expected = t_interval(10 * (1 - shares))
    assert [error[end] for end in ("value", "low", "high")] == pytest.approx(expected, rel=1e-4)
    assert (worst["value"], worst["low"]) == (pytest.approx(shares.min(), rel=1e-3), None)
    values = rows(gated[0], "question_metrics", evaluation_id=result["evaluation_id"])["value"]
    assert values.to_numpy() == pytest.approx(10 * (1 - shares), rel=1e-4, abs=1e-5)
    # The right answer is the one that the metric rewards, whatever doc_to_target says.
    log_probs = log_probs_of(model)
    assert result["acc"] == pytest.approx(tasks.are_right(log_probs, QUIZ).mean())
    rights = log_probs[range(len(QUIZ)), [one["answer"] for one in QUIZ]]
    assert result["nll"] == pytest.approx(-rights.sum(), rel=1e-5)


def test_an_accuracy_with_parts_of_a_point_is_paired_as_a_mean(gated, model, other):
    before, after = shares_of(model), shares_of(other)
    compared = ray_eval.compare(str(model), str(other), out=gated[0])
    (row,) = compared.filter(corpus="shares").to_dicts()
    assert ends(row, "acc_delta") == pytest.approx(t_interval(after - before), abs=1e-5)
    assert row["acc_p_value"] == pytest.approx(stats.ttest_rel(after, before).pvalue, rel=1e-3)
    assert row["flipped_to_right"] == ((after > 0.5) & (before <= 0.5)).sum() > 0
    error, worst = compared.filter(corpus="errors")["metrics"].item()
    assert ends(error, "delta") == pytest.approx(t_interval(10 * (before - after)), abs=1e-4)
    assert worst["delta"] == pytest.approx(after.min() - before.min(), rel=1e-3)


def test_a_gate_limits_the_first_metric_where_there_is_no_accuracy(gated, model, other):
    found = {(row["candidate"], row["corpus"]): row for row in gated[1].to_dicts()}
    assert len(found) == 4
    (check,) = found[str(other), "errors"]["checks"]
    assert (check["measure"], check["limit"]) == ("error_delta", 0.01)
    assert check["value"] == pytest.approx(10 * (shares_of(model) - shares_of(other)).mean(), 1e-4)
    assert [one["measure"] for one in found["twin", "shares"]["checks"]] == ["acc_delta"]
    assert found["twin", "errors"]["verdict"] == "pass"


@pytest.mark.parametrize(
    ("delta", "is_mean", "higher_is_better", "verdicts"),
    [
        ((-0.005, -0.009, 0.0), True, True, ["pass"]),
        ((-0.005, -0.02, 0.01), True, True, ["inconclusive"]),
        ((-3.0, -4.0, -2.0), True, True, ["fail"]),
        ((-3.0, -4.0, -2.0), True, False, ["pass"]),
        ((3.0, 2.0, 4.0), True, False, ["fail"]),
        ((-0.005, None, None), False, True, ["pass", "inconclusive"]),
        ((-0.02, None, None), False, True, ["fail", "inconclusive"]),
        ((0.02, None, None), False, False, ["fail", "inconclusive"]),
        ((None, None, None), False, True, ["inconclusive", "inconclusive"]),
    ],
)
def test_the_verdict_on_a_first_metric(delta, is_mean, higher_is_better, verdicts):
    facts = {"is_mean": is_mean, "higher_is_better": higher_is_better, "questions": 9}
    metric = PairedMetric(metric="m", reference_value=0, value=0, delta=Interval(*delta), **facts)
    comparison = Comparison.from_row(
        dict.fromkeys(Comparison.columns())
        | PairedAnswers(acc_delta=Interval(0, -0.1, 0.1)).to_row()
        | {"protocol": "task", "documents": 9, "metrics": [metric.to_row()]}
    )
    checks = accuracy_checks(Gate(reference="r", max_acc_drop=0.01), comparison)
    assert [check.verdict for check in checks] == verdicts


def test_a_metric_with_few_levels_has_an_interval_though_nothing_moved():
    values = np.tile([0, 50.0, 100], 8)
    (value, low, high), _ = change_of(values, values, np.ones(24))
    assert [value, low, high] == pytest.approx(t_interval(np.array([0] * 24 + [100, -100])))


def test_an_accuracy_in_percent_is_gated_in_points(tmp_path, model, other):
    code = f"{CODE}\ndef percent(*given):\n    return dict(acc=100.0 * (share(*given) > 0.5))"
    source = write_task(tmp_path, "own", QUIZ, code, process_results="utils.percent")
    gate = {"reference": model, "max_acc_drop": 0.01}
    (row,) = ray_eval.gate(job_of(other, source, tmp_path / "out", gate=gate)).to_dicts()
    before, after = (tasks.are_right(log_probs_of(one), QUIZ).mean() for one in (model, other))
    (check,) = (one for one in row["checks"] if one["measure"] == "acc_delta")
    assert check["value"] == pytest.approx(after - before)
    assert after != before


def test_a_gate_on_a_group_weighs_as_lm_eval_does_and_misses_no_member(tmp_path, model, other):
    """The reference gets all of the third member right, and that member has no `acc`."""
    picks = log_probs_of(model).argmax(1).tolist()
    easy = [one | {"answer": pick} for one, pick in zip(QUIZ, picks, strict=True)] * 3
    write_task(tmp_path, "a", QUIZ[:5])
    write_task(tmp_path, "b", easy[:20])
    write_task(tmp_path, "c", easy, metric_list=listing("acc_norm"))
    mixed = [{"metric": "acc", "weight_by_size": False}, {"metric": "acc_norm"}]
    group = {"group": "g", "task": ["a", "b", "c"], "aggregate_metric_list": mixed}
    gate = {"reference": model, "max_acc_drop": 0.05}
    job = job_of(other, write_yaml(tmp_path, "g", group), tmp_path / "out", gate=gate)
    (row,) = ray_eval.gate(job).to_dicts()

    def accuracy(folder, records):
        return tasks.are_right(log_probs_of(folder, records), records).mean()

    a, b = (accuracy(other, own) - accuracy(model, own) for own in (QUIZ[:5], easy[:20]))
    checks = {check["measure"]: check for check in row["checks"]}
    assert a != b
    assert checks["own acc_delta"]["value"] == pytest.approx((a + b) / 2)
    c = accuracy(other, easy) - 1
    assert checks["acc_delta"]["value"] == pytest.approx((5 * a + 20 * b + 72 * c) / 97)
    assert checks["acc_delta"]["verdict"] == "fail"


def test_a_group_in_suites_and_reports(tmp_path, model, other):
    for name, records in {"a": QUIZ[:5], "b": QUIZ[5:], "c": QUIZ[3:]}.items():
        last = write_task(tmp_path, name, records)
    averaged = [{"metric": name, "weight_by_size": False} for name in ("acc", "acc_norm")]
    group = {"group": "two", "task": ["a", "b"], "aggregate_metric_list": averaged}
    sources = write_yaml(tmp_path, "two", group), last
    corpora = [{"source": source, "shots": 1} for source in sources]
    out = tmp_path / "out"
    ray_eval.run(job_of([model, other], corpora, out, suites={"mine": ["two", "c"]}))
    members = rows(out, "suite_members", suite="mine")["corpus"]
    assert members.to_list() == ["a (1-shot)", "b (1-shot)", "c (1-shot)"]
    assert "mean acc_norm" in written(out).read_text()
    compared = ray_eval.compare(str(model), str(other), out=out).drop_nulls("suite")
    assert dict(compared.select("suite", "is_above_chance").rows()) == {
        "mine": True,
        "two (1-shot)": False,
    }

    member = f"lm-eval:{tmp_path}/a.yaml"
    again = ray_eval.run(job_of(model, [corpora[0], {"source": member, "shots": 1}], out))
    assert sorted(again["corpus"]) == ["a (1-shot)", "b (1-shot)"]

    twice = [sources[0], {"source": sources[0], "max_documents": 2}]
    with pytest.raises(ray_eval.InputError, match="has the group two twice"):
        ray_eval.run(job_of(model, twice, out))


def test_a_sample_stops_by_the_tasks_own_accuracy(tmp_path, model):
    records = tasks.quiz(1200)
    metrics = listing("acc") + listing("worst", aggregation="utils.least")
    code = (
        f"{CODE}\ndef both(*given):\n    return dict(acc=share(*given) / 10, worst=share(*given))"
    )
    keys = {"process_results": "utils.both", "metric_list": metrics}
    corpus = {"source": write_task(tmp_path, "own", records, code, **keys), "precision": 0.02}
    (result,) = ray_eval.run(job_of(model, corpus, tmp_path / "out")).to_dicts()
    drawn = rows(tmp_path / "out", "samples")
    assert len(drawn) < 600  # Whole points, a third of them won, would take 770.
    shares = shares_of(model, [records[number] for number in drawn["document"]]) / 10
    assert result["acc"] == pytest.approx(np.average(shares, weights=drawn["weight"]), rel=1e-4)
    assert [one["value"] for one in result["metrics"]] == [pytest.approx(result["acc"]), None]


def test_the_evaluator_gives_them_at_every_step(tmp_path, model, other):
    source = write_task(tmp_path, "own", QUIZ, CODE, **OF_ERROR)
    evaluator = ray_eval.Evaluator(source, str(model), out=tmp_path / "out")
    for step, folder in enumerate([model, other]):
        (result,) = evaluator(AutoModelForCausalLM.from_pretrained(folder), step).to_dicts()
        expected = 10 * (1 - shares_of(folder)).mean()
        assert result["metrics"][0]["value"] == pytest.approx(expected, rel=1e-4)
    assert len(rows(tmp_path / "out", "metrics", metric="error")) == 2
    assert len(rows(tmp_path / "out", "changes", against="previous")) == 1


def test_models_with_different_chat_templates_are_compared(tmp_path, model):
    template = "{% for m in messages %}{{ m.content }} -> {% endfor %}"
    terse = save_model(tmp_path / "terse", template=template)
    corpus = {"source": write_jsonl(tmp_path / "quiz.jsonl", QUIZ), "chat_template": True}
    results = ray_eval.run(job_of([model, terse], corpus, tmp_path / "out"))
    assert results["nll"].n_unique() == 2
    (row,) = ray_eval.compare(str(model), str(terse), out=tmp_path / "out").to_dicts()
    assert row["documents"] == len(QUIZ)

    save_model(terse, template=template.replace(" -> ", "\n\n"))
    edited = ray_eval.run(job_of(terse, corpus, tmp_path / "out"))
    assert edited["nll"].item() not in results["nll"]
    ids = results["evaluation_id"][0], edited["evaluation_id"].item()
    assert ray_eval.compare(*ids, out=tmp_path / "out")["documents"].item() == len(QUIZ)

    save_model(tmp_path / "plain", template=None)
    with pytest.raises(ray_eval.InputError, match=r"plain has no chat template for quiz\.jsonl"):
        ray_eval.run(job_of(tmp_path / "plain", corpus, tmp_path / "out"))
