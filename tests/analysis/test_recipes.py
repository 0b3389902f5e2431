import json
import math

import numpy as np
import pytest
from scipy import stats

import ray_eval
from ray_eval.store.recipes import without_seed
from tests.support.pages import said
from tests.support.recipes import DIFFICULTY, DOCUMENTS, add_runs, by_hand, check_estimate
from tests.support.stored import add_result

BITS = 1 / 4 / math.log(2)  # per byte, for each nat per token
LUCKS = [-0.03, 0.0, 0.04]


def compared(out, a, b, **keys):
    (row,) = ray_eval.compare(a, b, out, **keys).to_dicts()
    return row


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    out = tmp_path_factory.mktemp("recipes")
    adam = add_runs(out, "adam", LUCKS)
    muon = add_runs(out, "muon", [0.03, -0.02, 0.05], change=np.linspace(-0.03, 0.03, DOCUMENTS))
    add_runs(out, "soap", [0.01, -0.01], change=-0.5)
    lone = add_runs(out, "lone", [0.06])
    return out, adam, muon, lone


@pytest.mark.parametrize(
    ("run", "recipe"),
    [
        ("runs/muon-seed1/step-*", "runs/muon/step-*"),
        ("runs/muon/seed_12/checkpoint-*", "runs/muon/checkpoint-*"),
        ("runs/muon/seeds/2", "runs/muon"),
        ("runs/seed=3-muon", "runs/muon"),
        ("muon_Seed3_lr1e-3", "muon_lr1e-3"),
        ("muonSeed3.pt", "muon.pt"),
        ("EleutherAI/pythia-160m-seed1@step*", "EleutherAI/pythia-160m@step*"),
        ("muon/seed_42.pt", "muon.pt"),
        ("seed7", "seed*"),
        *(
            (name, name)
            for name in (
                "org/Seed-7B",
                "org/Seed-1.5B",
                "doubao-seed-1.6",
                "flaxseed2",
                "training-2",
            )
        ),
    ],
)
def test_the_default_recipe_is_the_run_without_its_seed(run, recipe):
    assert without_seed(run) == recipe


def test_the_interval_allows_for_runs_and_documents(store):
    out, adam, muon, _ = store
    row = compared(out, "runs/adam/step-*", "muon")
    ends, p, run_share = by_hand((adam, muon))
    check_estimate(row, "bpb_delta", ends * BITS)
    check_estimate(row, "ppl_ratio", np.exp(ends))
    assert (row["p_value"], row["run_share"]) == pytest.approx((p, run_share))
    assert (row["reference_bpb"], row["ppl"]) == pytest.approx(
        (adam.mean() * BITS, math.exp(muon.mean()))
    )
    assert [run["score"] for run in row["runs"]] == pytest.approx(muon.mean(1) * BITS)
    assert (row["candidate"], row["step"], row["notes"]) == ("runs/muon/step-*", 200, [])
    for domain, half in zip(row["domains"], np.split(np.arange(DOCUMENTS), 2), strict=True):
        check_estimate(domain, "bpb_delta", by_hand((adam[:, half], muon[:, half]))[0] * BITS)

    assert json.loads(said(out, "compare", "adam", "muon", "--json")) == [row]
    printed = said(out, "compare", "adam", "muon")
    assert "runs/muon/step-* cannot be told from runs/adam/step-*" in printed
    assert f"{run_share:.0%} is from the runs" in printed
    assert f"about {row['runs_needed']} more runs of each would decide it" in printed
    assert "is better than" in said(out, "compare", "adam", "soap")


def test_a_step_is_chosen_and_a_wrong_one_is_refused(store):
    out = store[0]
    assert "· step 100" in said(out, "compare", "adam", "muon", "--step", 100)
    for a, b, step, message in [
        ("adam", "muon", 150, "do not both have step 150 on c: .* has the steps 100, 200"),
        ("adam", "runs/adam", None, "Both names mean runs/adam/step"),
        ("adam", "runs/adam-seed1/step-200", None, "is on both sides"),
        ("runs", "muon", None, "Several runs match"),
        ("runs/adam-seed1/step-100", "runs/adam-seed1/step-200", 100, "A step goes with recipes"),
        ("runs/adm/step-*", "muon", None, r"Did you mean 'runs/adam/step-\*'"),
    ]:
        with pytest.raises(ray_eval.InputError, match=message):
            ray_eval.compare(a, b, out, step=step)


def test_no_seed_is_called_better_than_another(store):
    names = "runs/adam-seed3/step-200", "runs/adam-seed1/step-200"
    assert compared(store[0], *names)["p_value"] < 1e-9
    printed = said(store[0], "compare", *names)
    assert "two runs of one recipe" in printed
    assert not any(words in printed for words in ("is better than runs", "is worse", "chance"))
    assert "two runs of one recipe" in said(store[0], "compare", "adam-seed1", "adam-seed3")
    assert "is worse than" in said(store[0], "compare", names[1], "runs/adam-seed3/step-100")


def test_two_checkpoints_are_set_against_the_seed_noise(store):
    out, adam, muon, _ = store
    pooled = np.mean([runs.mean(1).var(ddof=1) for runs in (adam, muon)])
    names = "runs/muon-seed3/step-200", "runs/adam-seed1/step-200"
    row = compared(out, *names)
    assert row["seed_noise"] == pytest.approx(stats.t.ppf(0.975, 4) * (2 * pooled) ** 0.5 * BITS)
    printed = said(out, "compare", *names)
    assert "It speaks of these two checkpoints" in printed
    assert "is within the seed noise" in printed
    assert "beyond the seed noise" in said(out, "compare", names[0], "runs/soap-seed1/step-200")
    assert compared(out, names[0], "runs/adam-seed1/step-100")["seed_noise"] is None


@pytest.mark.parametrize("name", ["lone", "runs/lone-seed1/step-200"])
def test_one_run_takes_its_luck_from_the_other_recipe(store, name):
    out, adam, _, lone = store
    row = compared(out, "adam", name)
    low, high = stats.ttest_ind(lone.mean(1), adam.mean(1)).confidence_interval()
    assert row["seed_noise"] == pytest.approx((high - low) / 2 * BITS)
    assert row["bpb_delta_low"] == pytest.approx(low * BITS, rel=0.01)
    printed = said(out, "compare", "adam", name)
    assert "has one run here, so this speaks of that checkpoint" in printed
    assert "is within the seed noise" in printed


def test_the_finding_ranks_recipes(store):
    printed = said(store[0], "show")
    assert printed.startswith("On c at step 200, the recipe runs/soap/step-* is best")
    assert "2= runs/adam/step-*" in printed
    assert "2= runs/lone/step-*" in printed


def test_the_seeds_of_a_lone_recipe_have_no_winner(tmp_path):
    add_runs(tmp_path, "adam", LUCKS)
    finding = said(tmp_path, "show").partition(" rank ")[0]
    assert "over 3 runs, which range from" in finding
    assert "seed1" not in finding


def test_a_run_that_stopped_early_is_never_dropped_unsaid(tmp_path):
    add_runs(tmp_path, "adam", LUCKS, (0, 100, 200))
    add_runs(tmp_path, "muon", LUCKS[:2], (0, 100, 200))
    add_runs(tmp_path, "muon", [1], (0, 100), first_seed=3)
    row = compared(tmp_path, "adam", "muon")
    assert (row["step"], len(row["runs"])) == (100, 3)
    assert (row["later_step"], row["runs_behind"]) == (200, ["runs/muon-seed3/step-*"])
    assert "Other runs reach step 200, but not runs/muon-seed3" in said(
        tmp_path, "compare", "adam", "muon"
    )
    row = compared(tmp_path, "adam", "muon", step=200)
    assert (len(row["runs"]), row["runs_left_out"]) == (2, ["runs/muon-seed3/step-*"])

    add_runs(tmp_path, "other", LUCKS, (0, 50))
    with pytest.raises(ray_eval.InputError, match="no step in common"):
        compared(tmp_path, "adam", "other")
    printed = said(tmp_path, "show")
    assert printed.startswith("On c at step 200")
    assert "Not ranked, for having no result there: runs/other/step-*" in printed


def test_a_run_counts_once(tmp_path):
    add_runs(tmp_path, "adam", LUCKS)
    muon = add_runs(tmp_path, "muon", LUCKS, recipe="muon")
    series = "runs/muon-seed1/step-*"
    extra = {"recipe": "muon", "step": 200}
    add_result(tmp_path, "runs/muon-seed1/final", muon[0], 2, recipe="muon")
    add_result(
        tmp_path, "aside", muon[0] + 1, 2, series=f"{series} (abandoned from step 9)", **extra
    )
    add_result(tmp_path, series[:-1] + "200", muon[0] + 1, 2, series=series, dtype="x", **extra)
    row = compared(tmp_path, "adam", "muon")
    assert [run["score"] for run in row["runs"]] == pytest.approx(muon.mean(1) * BITS)
    assert row["notes"] == ["Not counted, for having no step: runs/muon-seed1/final."]


def test_a_name_means_the_model_before_the_recipe(tmp_path):
    for name, luck in ("m", 0), ("m-seed1", 0.1), ("n-seed1", 0.2), ("n-seed2", 0.3):
        add_result(tmp_path, name, DIFFICULTY + luck)
    row = compared(tmp_path, "m", "n")
    assert (len(row["reference_runs"]), len(row["runs"]), row["step"]) == (1, 2, None)
    assert row["bpb_delta"] == pytest.approx(0.25 * BITS)
    assert set(ray_eval.open(tmp_path).latest.collect()["recipe"]) == {"m", "n"}


def test_runs_are_compared_on_the_documents_that_all_scored(tmp_path):
    losses = DIFFICULTY + np.random.default_rng(1).normal(0, 0.1, (4, DOCUMENTS))
    for name, own, first in zip(
        ["a-seed1", "a-seed2", "b-seed1", "b-seed2"], losses, [0, 5, 0, 2], strict=True
    ):
        text = {"corpus_fingerprint": str(first), "texts": np.arange(first, DOCUMENTS)}
        add_result(tmp_path, name, own[first:], **text)
    row = compared(tmp_path, "a", "b")
    check_estimate(row, "bpb_delta", by_hand((losses[:2, 5:], losses[2:, 5:]))[0] * BITS)
    assert any("on the 35 documents" in note for note in row["notes"])


def test_the_survivor_of_a_recipe_that_diverges_is_not_called_best(tmp_path):
    add_runs(tmp_path, "adam", LUCKS)
    add_runs(tmp_path, "soap", LUCKS, change=0.1)
    add_runs(tmp_path, "muon", [-0.5, -0.51])
    add_runs(tmp_path, "muon", [2], (100,), first_seed=3)
    finding = said(tmp_path, "show").partition(" rank recipe")[0]
    assert "runs/muon/step-* ranks first" in finding
    assert "no verdict on it, since it leaves out runs/muon-seed3/step-*" in finding
    assert "chance" not in finding


def test_a_run_that_has_just_begun_leaves_the_finding_as_it_was(tmp_path):
    add_runs(tmp_path, "adam", LUCKS)
    add_runs(tmp_path, "muon", LUCKS, change=0.5)
    before = said(tmp_path, "show").partition(" rank recipe")[0]
    add_runs(tmp_path, "muon", [0], (100,), first_seed=4)
    assert said(tmp_path, "show").startswith(
        f"{before} Left out, for having no result there: runs/"
    )


@pytest.mark.parametrize(
    "final",
    [
        "runs/{}/checkpoint-final",
        "runs/{}",
        "runs/{}-last.pt",
        "runs/{}/final_merged",
        "runs/{}/checkpoint-best-loss",
    ],
)
def test_a_final_checkpoint_is_no_rival_of_its_own_run(final, tmp_path):
    for name in "adam", "muon":
        for seed, losses in enumerate(add_runs(tmp_path, name, LUCKS), 1):
            add_result(tmp_path, final.format(f"{name}-seed{seed}"), losses - 0.01)
    assert ray_eval.open(tmp_path).latest.collect()["recipe"].n_unique() == 2
    row = compared(tmp_path, "adam", "muon")
    assert (len(row["runs"]), row["notes"][0][:31]) == (3, "Not counted, for having no step")
    assert "Not counted, for having no step" in said(tmp_path, "show")
    own = final.format("adam-seed1")
    assert compared(tmp_path, own, "runs/adam-seed2/step-200")["is_one_recipe"]
    assert "is better than" in said(tmp_path, "compare", "runs/adam-seed1/step-200", own)

    add_result(tmp_path, final.format("muon-seed4"), DIFFICULTY)
    assert len(compared(tmp_path, "adam", "muon")["runs_left_out"]) == 1


def test_the_best_and_the_last_checkpoint_are_one_run(tmp_path):
    for number, name in enumerate(["a/best", "a/last", "b/best", "b/last"]):
        add_result(tmp_path, name, DIFFICULTY + number, recipe=name[0])
    row = compared(tmp_path, "a", "b")
    assert [run["model"] for run in row["reference_runs"] + row["runs"]] == ["a/last", "b/last"]
    for number, name in enumerate(["c/final-1", "c/final-2", "c/best_seed3.pt"]):
        add_result(tmp_path, name, DIFFICULTY + number, recipe="c")
    assert len(compared(tmp_path, "a", "c")["runs"]) == 3


@pytest.mark.parametrize(("last", "best"), [("/checkpoint-last", "/model_best"), ("", "/best")])
def test_a_runs_best_checkpoint_counts_only_for_lack_of_another(last, best, tmp_path):
    for seed, luck in enumerate(LUCKS):
        for name, at_last, at_best in ("a", 0, -0.1), ("b", 0.5, -0.6):
            add_result(tmp_path, f"{name}-seed{seed}{last}", DIFFICULTY + luck + at_last)
            add_result(tmp_path, f"{name}-seed{seed}{best}", DIFFICULTY + luck + at_best)
    assert compared(tmp_path, "a", "b")["bpb_delta"] == pytest.approx(0.5 * BITS)


def test_a_seed_that_has_only_begun_displaces_no_finished_runs(tmp_path):
    for seed, luck in enumerate(LUCKS, 1):
        for name, change in ("a", 0), ("b", 0.3):
            add_result(tmp_path, f"runs/{name}-seed{seed}/final", DIFFICULTY + luck + change)
    add_runs(tmp_path, "a", [1], (100,), first_seed=4)
    row = compared(tmp_path, "a", "b")
    assert row["bpb_delta"] == pytest.approx(0.3 * BITS)
    assert row["runs_left_out"] == ["runs/a-seed4/step-*"]
    assert "no verdict on it, since it leaves out runs/a-seed4" in said(tmp_path, "show")


@pytest.mark.parametrize("old", ["runs/muon_seed_01", "scratch/job17"])
def test_a_run_that_was_renamed_and_went_on_is_one_run(old, tmp_path):
    add_runs(tmp_path, "adam", LUCKS)
    add_runs(tmp_path, "muon", LUCKS, recipe="muon")
    stored = ray_eval.open(tmp_path).results.filter(model="runs/muon-seed1/step-100").collect()
    labels = {"series": f"{old}/step-*", "step": 100, "recipe": "muon"}
    add_result(tmp_path, f"{old}/step-100", DIFFICULTY, 2, revision=stored["revision"][0], **labels)
    row = compared(tmp_path, "adam", "muon")
    assert (row["step"], len(row["runs"]), row["runs_left_out"]) == (200, 3, [])


def test_a_model_beside_a_run_is_not_its_final_checkpoint(tmp_path):
    add_runs(tmp_path, "adam", LUCKS)
    add_result(tmp_path, "runs/adam-seed1/elastic-7b", DIFFICULTY)
    names = "runs/adam-seed1/elastic-7b", "runs/adam-seed2/step-200"
    assert not compared(tmp_path, *names)["is_one_recipe"]


def test_a_seed_that_got_no_further_than_the_shared_start_is_no_copy(tmp_path):
    add_runs(tmp_path, "adam", LUCKS)
    add_runs(tmp_path, "muon", LUCKS[:2], change=-1)
    for seed in 1, 2, 3:
        series = f"runs/muon-seed{seed}/step-*"
        add_result(tmp_path, f"{series[:-1]}0", DIFFICULTY, 2, series=series, step=0, revision="r")
    assert "That is no verdict on it" in said(tmp_path, "show")
    assert compared(tmp_path, "adam", "muon")["runs_left_out"] == ["runs/muon-seed3/step-*"]


def test_short_trials_do_not_take_the_ranking_back(tmp_path):
    for name in "adam", "muon":
        add_runs(tmp_path, name, LUCKS)
    for name in "xyz":
        add_runs(tmp_path, name, [0], (100,))
    assert said(tmp_path, "show").startswith("On c at step 200")
    add_runs(tmp_path, "w", [0] * 4, (100,))
    printed = said(tmp_path, "show")
    assert printed.startswith("On c at step 100")
    assert "runs/muon/step-* reach step 200" in printed


@pytest.mark.parametrize("is_live", [False, True])
def test_runs_that_were_moved_or_also_scored_live_count_once(is_live, tmp_path):
    add_runs(tmp_path, "adam", LUCKS)
    muon = add_runs(tmp_path, "muon", LUCKS, (200,), recipe="muon")
    before = compared(tmp_path, "adam", "muon")
    for number, (run, losses) in enumerate(zip(before["runs"], muon, strict=True)):
        copy = {"model_source": "a live module"} if is_live else {"revision": run["evaluation_id"]}
        labels = {"series": f"z-seed{number + 1}", "step": 200, "recipe": "muon"}
        add_result(tmp_path, f"z-seed{number + 1}/step-200", losses, 2, **copy, **labels)
    after = compared(tmp_path, "adam", "muon")
    assert (len(after["runs"]), after["p_value"]) == (3, pytest.approx(before["p_value"]))
    assert "Not counted" in after["notes"][0]


def test_equal_contexts_are_preferred_to_each_models_own(tmp_path):
    own = {"is_default_context": True, "full_context_share": 1.0}
    add_runs(tmp_path, "long", LUCKS, change=-0.5, context=16, stride=8, **own)
    short = add_runs(tmp_path, "short", LUCKS, **own)
    assert compared(tmp_path, "long", "short")["reference_context"] == 16
    assert "Each had its own context" in said(tmp_path, "show")
    long = add_runs(tmp_path, "long", LUCKS, full_context_share=1.0)
    check_estimate(
        compared(tmp_path, "long", "short"), "bpb_delta", by_hand((long, short))[0] * BITS
    )


def test_one_text_may_have_two_names(tmp_path):
    add_runs(tmp_path, "adam", LUCKS)
    add_runs(tmp_path, "muon", LUCKS, corpus="copy")
    assert len(compared(tmp_path, "adam", "muon")["runs"]) == 3


def test_models_that_are_no_training_runs_borrow_no_luck(tmp_path):
    for name, luck in ("m-seed1", 1), ("m-seed2", 1.5), ("big", 0), ("big-q8", 0.01):
        add_result(tmp_path, name, DIFFICULTY + luck)
    assert compared(tmp_path, "big", "big-q8")["seed_noise"] is None
    assert said(tmp_path, "show").startswith("On c, big is best")
