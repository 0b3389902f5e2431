"""What regression checks come to when a corpus changes, a checkpoint goes, or a job samples."""

import math
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import ray_eval
from ray_eval.steps import workloads
from ray_eval.steps.targets import Target
from ray_eval.store.opening import open_store
from tests.support import runs, tiny
from tests.support.corpora import write_jsonl
from tests.support.engines import Formula
from tests.support.pages import written


def prose(count, seed=0, kind="prose"):
    letters = np.random.default_rng(seed).integers(97, 123, (count, 8), np.uint8)
    return [{"text": bytes(row).decode(), "kind": kind} for row in letters]


class Nights:
    """Runs jobs on one series. A step's loss is a base, its `rise`, and `on_digits` for a digit."""

    def __init__(self, folder, patch):
        self.folder = folder
        self.out = folder / "out"
        self.steps = {}
        patch.setattr(workloads, "load_engine", self._engine)

    def save(self, step, rise=0.0, on_digits=0.0, **config):
        path = self.folder / f"step-{step}"
        runs.without_weights(path, tiny.byte_tokenizer("eos"), step=step, rise=rise, **config)
        self.steps[step] = rise, on_digits

    def delete(self, step):
        shutil.rmtree(self.folder / f"step-{step}")
        del self.steps[step]

    def run(self, records, file="c.jsonl", job=(), rescore=False, **corpus):
        """Returns each step's verdict."""
        source = write_jsonl(self.folder / file, records) if records else self.folder / file
        models = [
            {"source": self.folder / f"step-{n}", "name": f"s{n}", "series": "s", "step": n}
            for n in self.steps
        ]
        keys = {
            "models": models,
            "corpora": {"source": source, "domain_field": "kind", **corpus},
            "protocols": {"context": 16},
            **{"engine": "torch", "device": "cpu", "executor": "local", "threads": 1},
            "out": self.out,
        }
        self.results = ray_eval.run(keys | dict(job), rescore=rescore)
        tables = ray_eval.open(self.out)
        self.last = tables.runs.sort("started_at").collect().row(-1, named=True)
        self.changes = tables.changes.filter(run_id=self.last["run_id"]).collect()
        outcomes = tables.outcomes.filter(run_id=self.last["run_id"]).collect()
        self.reasons = dict(outcomes["model", "reason"].rows())
        self.summary = (self.out / "summary.md").read_text()
        return dict(outcomes["model", "verdict"].rows())

    def _engine(self, spec):
        rise, on_digits = self.steps[int(spec.model.rpartition("-")[2])]
        engine = Formula(lambda ids: ids[1:] % 7 / 9 + 1 + rise + on_digits * (ids[1:] < 58))
        engine.can_swap = False
        return engine


@pytest.fixture
def nights(tmp_path, monkeypatch):
    return Nights(tmp_path, monkeypatch)


PROSE = prose(40)
FIRST = "first of its series"


@pytest.mark.parametrize("change", ["added", "reordered", "crlf", "renamed", "format 2"])
def test_a_deleted_checkpoint_is_still_compared_after_the_corpus_changes(nights, change):
    nights.save(1)
    assert nights.run(PROSE) == {"s1": FIRST}
    nights.delete(1)
    nights.save(2, 0.1)
    records, file = [*PROSE, *prose(1, 1)], "c.jsonl"
    if change == "reordered":
        records = records[::-1]
    elif change == "renamed":
        file = "d.jsonl"
    elif change == "crlf":
        records = None
        path = nights.folder / file
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    elif change == "format 2":
        drop_hashes(nights)
    assert nights.run(records, file) == {"s2": "regressed"}
    assert nights.changes["ppl_ratio"].to_list() == pytest.approx([math.exp(0.1)] * 2)
    assert set(nights.changes["clusters"]) == {40}


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"records": [*PROSE, *prose(1, 1)], "file": "d.jsonl"}, "regressed"),
        ({"records": PROSE + prose(50, 1, "more")}, "regressed"),
        ({"records": prose(40, 1)}, "not compared"),
        ({"job": {"protocols": {"context": 4}}}, "not compared"),
    ],
)
def test_an_older_checkpoint_that_was_kept_does_not_hide_the_deleted_one(nights, change, verdict):
    nights.save(1, 0.5)
    nights.save(2)
    nights.run(PROSE)
    nights.delete(2)
    nights.save(3, 0.2)
    assert nights.run(**{"records": PROSE} | change)["s3"] == verdict
    nights.run(**{"records": PROSE} | change)
    assert nights.changes.is_empty()


def test_a_late_step_is_compared_with_the_next_one_that_the_job_does_not_list(nights):
    nights.save(2, 0.1)
    nights.run(PROSE)
    nights.delete(2)
    nights.save(1)
    assert nights.run(PROSE) == {"s1": FIRST}
    assert set(nights.changes["model", "reference", "is_regression"].rows()) == {("s2", "s1", True)}
    assert nights.last["status"] == "regressed"


def test_an_old_checkpoint_that_is_saved_again_hides_no_later_one(nights):
    for step, rise in (1, 0.8), (2, 0.5), (3, 0.1), (1, 0.79):
        nights.save(step, rise)
        nights.run(PROSE)
    nights.delete(2)
    nights.delete(3)
    nights.save(4, 0.6)
    assert nights.run(PROSE)["s4"] == "regressed"


def test_a_deleted_steps_regression_is_not_raised_again_by_a_fuller_step_before_it(nights):
    nights.save(1)
    nights.save(2, 0.1)
    nights.run(prose(1500), precision=0.05)
    nights.delete(2)
    nights.save(3, -0.1)
    assert (nights.run(prose(1500))["s3"], nights.last["status"]) == ("no worse", "ok")


@pytest.mark.parametrize("job", [{}, {"watch": {"baseline": "s1"}}])
@pytest.mark.parametrize("saved_again", [[1], [2], [1, 2]])
def test_the_same_numbers_under_a_new_id_raise_no_regression_again(nights, saved_again, job):
    nights.save(1)
    nights.save(2, 0.1)
    nights.run(PROSE, job=job)
    for step in saved_again:
        nights.save(step, *nights.steps[step], use_cache=False)
    nights.run(PROSE, job=job)
    assert (nights.last["scored"], nights.last["status"]) == (len(saved_again), "ok")


@pytest.mark.parametrize(("rise", "status"), [(0, "ok"), (-0.1, "regressed")])
def test_a_late_step_raises_the_next_ones_regression_only_if_it_is_greater(nights, rise, status):
    nights.save(1)
    nights.save(3, 0.1)
    nights.run(PROSE)
    nights.save(2, rise)
    nights.run(PROSE)
    assert nights.last["status"] == status


def test_a_baseline_with_new_weights_is_a_new_reason_for_alarm(nights):
    nights.save(2, 0.1)
    for rise in 0, 0.05:
        nights.save(1, rise)
        nights.run(PROSE, job={"watch": {"baseline": "s1"}})
        rows = nights.changes.filter("is_regression", model="s2", against="baseline")
        assert rows["ppl_ratio"].to_list() == pytest.approx([math.exp(0.1 - rise)])


def test_an_overwritten_checkpoint_alarms_each_time_it_goes_bad_whatever_the_corpus_does(nights):
    edited = PROSE + prose(1, 1)
    for rise, records, status in [
        (0, PROSE, "ok"),
        (0.1, PROSE, "regressed"),
        (0.1, edited, "ok"),
        (0.1, PROSE, "ok"),
        (0, edited, "ok"),
        (0.1, PROSE, "regressed"),
    ]:
        nights.save(1, rise)
        nights.run(records)
        assert nights.last["status"] == status


def test_a_regression_on_a_sample_is_not_raised_again_on_all_the_text(nights):
    nights.save(1)
    nights.save(2, 0.1)
    nights.run(prose(1500), precision=0.05)
    assert (nights.last["status"], nights.results["share_scored"].max() < 1) == ("regressed", True)
    assert (nights.run(prose(1500))["s2"], nights.last["status"]) == ("regressed", "ok")


def test_a_trial_does_not_use_up_the_nights_alarm(nights):
    nights.save(1)
    nights.save(2, 0.1)
    for keys in {"max_documents": 10}, {}:
        nights.run(PROSE, **keys)
        assert nights.last["status"] == "regressed"


def drop_hashes(nights):
    store = open_store(str(nights.out))
    key = nights.results["evaluation_id"][0]
    documents = store.read_table("documents", key).with_columns(text_hash=None)
    store.write_table("documents", key, [documents])


def test_a_result_whose_corpus_was_hashed_with_an_idle_seed_meets_a_sample(nights):
    records = prose(2000)
    nights.save(1)
    nights.run(records)
    drop_hashes(nights)
    as_format_2 = {"corpus_fingerprint": "seeded", "corpus_options": '{"seed": 1}', "format": 2}
    open_store(str(nights.out)).write_result(nights.results.row(0, named=True) | as_format_2)
    nights.delete(1)
    nights.save(2, 0.1)
    assert nights.run(records, precision=0.05, seed=1) == {"s2": "regressed"}
    (row,) = ray_eval.compare("s1", "s2", nights.out).to_dicts()
    assert (row["ppl_ratio"], row["share_scored"] < 1) == (pytest.approx(math.exp(0.1)), True)


def test_without_hashes_documents_that_moved_are_not_paired(nights):
    records = [{"text": "ab" * n, "kind": "k"} for n in range(1, 30)]
    nights.save(1)
    nights.run(records)
    drop_hashes(nights)
    nights.delete(1)
    nights.save(2)
    assert nights.run(records[1:]) == {"s2": "not compared"}
    assert "an earlier release did not record enough" in nights.reasons["s2"]


@pytest.mark.parametrize("keeps_first", [True, False])
def test_a_change_to_the_corpus_raises_no_regression_again(nights, keeps_first):
    nights.save(1)
    nights.run(PROSE)
    nights.save(2, 0.1)
    assert nights.run(PROSE) == {"s1": None, "s2": "regressed"}
    if not keeps_first:
        nights.delete(1)
    for added in 1, 2:
        assert nights.run(PROSE + prose(added, 1))["s2"] == "regressed"
        assert (nights.last["status"], nights.last["regressions"]) == ("ok", 0)
        assert "reported before" in nights.reasons["s2"]
    assert nights.run(PROSE + prose(2, 1))["s2"] is None
    assert 'id="earlier"' in written(nights.out).read_text()


def test_harm_that_only_new_documents_show_is_raised(nights):
    nights.save(1)
    nights.save(2, on_digits=1)
    assert nights.run(PROSE) == {"s1": FIRST, "s2": "no worse"}
    digits = [{"text": str(n) * 4, "kind": "digits"} for n in range(10, 25)]
    assert nights.run(PROSE + digits)["s2"] == "regressed"
    assert nights.last["status"] == "regressed"


def test_a_reported_rise_hides_no_greater_one_and_none_that_was_undecided(nights):
    def digits(first, count, kind):
        return [{"text": f"{n:08}", "kind": kind} for n in range(first, first + count)]

    nights.save(1)
    nights.save(2, 0.02, on_digits=2)
    nights.run(PROSE)
    nights.run(PROSE + digits(0, 30, "prose"))
    assert nights.last["status"] == "regressed"
    assert nights.changes["ppl_ratio"][0] == pytest.approx(math.exp(0.02 + 2 * 30 / 70))

    nights.out = nights.folder / "another"
    nights.save(2, on_digits=1)
    records = prose(400) + digits(0, 15, "code") + prose(9, 3, "rare") + digits(20, 1, "rare")
    for more, domains in ([], {None, "code"}), (digits(100, 40, "rare"), {None, "rare"}):
        nights.run(records + more, "d.jsonl")
        assert set(nights.changes.filter("is_regression")["domain"]) == domains


def test_a_step_whose_series_was_on_other_text_is_not_taken_for_its_first(nights):
    nights.save(1)
    nights.run(PROSE, "val-v1.jsonl")
    nights.delete(1)
    nights.save(2, 1.0)
    assert nights.run(prose(40, 5), "val-v2.jsonl") == {"s2": "not compared"}
    assert nights.reasons["s2"].startswith("s1 was not scored on this text")


def test_a_trial_replaces_nothing_and_skip_broken_makes_no_other_corpus(nights):
    nights.save(1)
    nights.run(PROSE)
    nights.run(PROSE + prose(1, 1), skip_broken=True)
    nights.run(PROSE + prose(1, 1), max_documents=5)
    assert ray_eval.open(nights.out).latest.collect()["documents"].to_list() == [41, 5]


def test_the_best_is_chosen_on_shared_text_and_a_trial_hides_no_step(nights):
    easy = [{"text": "b" * n, "kind": "prose"} for n in range(2, 12)]  # the letter of least loss
    nights.save(1)
    nights.run(PROSE)
    for step, records, corpus in (2, PROSE + easy, {}), (3, PROSE, {"max_documents": 5}):
        nights.delete(step - 1)
        nights.save(step, 0.008 if step == 2 else 0.004)
        assert nights.run(records, **corpus) == {f"s{step}": "no worse"}
    nights.delete(3)
    nights.save(4, 0.016)
    assert nights.run(PROSE + prose(1, 1)) == {"s4": "regressed"}
    rows = nights.changes["against", "reference", "is_regression"].rows()
    assert rows == [("previous", "s2", False), ("best", "s1", True)]


def test_every_new_result_is_accounted_for(nights):
    records = [*PROSE, {"text": "12345678", "kind": "prose"}]
    for step, rise, on_digits in (1, 0, 0), (2, -0.1, 0), (3, -0.1, 1), (4, 0.1, 0):
        nights.save(step, rise, on_digits)
    expected = {"s1": FIRST, "s2": "no worse", "s3": "undecided", "s4": "regressed"}
    assert nights.run(records) == expected
    assert "1 regressed, 1 undecided, 1 no worse, 1 first of its series" in nights.summary
    assert nights.reasons["s3"].startswith("Perplexity may have risen by")
    assert set(nights.run(records).values()) == {None}

    nights.steps.clear()
    for step, keys, reason in [
        (5, {"job": {"protocols": {"context": 4}}}, "differ in context 16 and 4"),
        (6, {"job": {"dtype": "bfloat16"}}, "dtype float32 and bfloat16"),
        (7, {"records": prose(40, 1)}, "dtype bfloat16 and float32"),
        (8, {"records": prose(40, 3)}, "share no document"),
    ]:
        nights.save(step)
        assert nights.run(**{"records": records} | keys) == {f"s{step}": "not compared"}
        assert reason in nights.reasons[f"s{step}"]
        assert reason in nights.summary
        nights.delete(step)
    nights.save(9, -1)
    assert nights.run(prose(40, 3)[:5] + prose(40, 2)) == {"s9": "undecided"}
    assert "on only 11% of this text" in nights.reasons["s9"]
    page = written(nights.out).read_text()
    assert (nights.reasons["s9"] in page, "Not scored" in page) == (True, False)


def test_a_model_that_fails_has_that_verdict(nights):
    nights.save(1, math.nan)
    with pytest.raises(ray_eval.EvaluationError):
        nights.run(PROSE)
    assert ray_eval.open(nights.out).outcomes.collect()["verdict"].to_list() == ["failed"]


def with_code(count, harmed):
    """Digits are in every `harmed`th document of a small domain."""
    code = prose(count, 1, "code")
    for number in range(0, count, harmed):
        code[number]["text"] = f"{number:08}"
    return prose(6000) + code


@pytest.mark.parametrize("first", ["full", "a sample, deleted", "in the job"])
def test_a_sample_finds_harm_to_a_tenth_of_a_small_domain(nights, first):
    records = with_code(120, 10)
    nights.save(1)
    if first != "in the job":
        nights.run(records, **({} if first == "full" else {"precision": 0.05}))
        nights.delete(1)
    nights.save(2, on_digits=2)
    assert nights.run(records, precision=0.05)["s2"] == "regressed"
    (change,) = nights.changes.filter(domain="code", against="previous").to_dicts()
    assert (change["is_regression"], change["share_scored"]) == (True, 1)
    assert change["ppl_ratio"] == pytest.approx(math.exp(0.2))
    assert nights.results["share_scored"].max() < 1


@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_earlier_sample_grows_with_the_new_one_if_it_can(nights, is_deleted):
    records = [one | {"kind": "code"} for one in with_code(120, 1)]
    nights.save(1)
    nights.run(records, precision=0.05)
    first_share = nights.results["share_scored"][0]
    if is_deleted:
        nights.delete(1)
    nights.save(2, on_digits=0.45)  # on 2% of the text, so perplexity rises by 0.9%
    verdict = nights.run(records, precision=0.05)["s2"]
    shares = nights.results["share_scored"].to_list()
    assert verdict == "undecided"
    if is_deleted:
        assert shares == [first_share]
    else:
        assert shares == [1, 1]
        assert nights.changes["ppl_ratio"][0] == pytest.approx(math.exp(0.45 * 120 / 6120))
        assert len(ray_eval.open(nights.out).results.collect()) == 2
    assert set(nights.run(records, precision=0.05).values()) == {None}
    assert nights.last["tokens"] == 0


@pytest.mark.long
@pytest.mark.parametrize("rescore", [False, True])
def test_samples_that_grow_equal_the_full_results(nights, rescore):
    records = [one | {"kind": "code"} for one in with_code(120, 1)]
    nights.save(1)
    nights.save(2, on_digits=0.5)
    nights.run(records, precision=0.05, rescore=rescore)
    first, second = nights.results.sort("step")["ppl"]
    assert nights.results["share_scored"].to_list() == [1, 1]
    ids = np.frombuffer("".join(one["text"] for one in records).encode(), np.uint8)
    assert first == pytest.approx(math.exp((ids % 7 / 9 + 1).mean()))
    assert second / first == pytest.approx(math.exp(0.5 * 120 / 6120))


def test_a_clear_change_needs_only_the_first_round(nights):
    for step, rise in (1, 0), (2, -0.1), (3, 0.1):
        nights.save(step, rise)
    verdicts = nights.run(prose(6000), precision=0.05)
    assert verdicts == {"s1": FIRST, "s2": "no worse", "s3": "regressed"}
    assert nights.results["share_scored"].max() < 0.1


def test_a_thin_sample_of_an_earlier_release_is_not_taken_for_no_worse(nights, monkeypatch):
    records = with_code(120, 120)
    nights.save(1)
    with monkeypatch.context() as patch:
        first_round = Target.first_round
        patch.setattr(Target, "first_round", lambda *a: replace(first_round(*a), least_rates=None))
        nights.run(records, precision=0.05)
    nights.delete(1)
    nights.save(2, on_digits=20)
    assert nights.run(records, precision=0.05) == {"s2": "undecided"}
    assert nights.changes.filter(pl.col("domain") == "code")["clusters"].max() < 30
