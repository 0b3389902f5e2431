import pytest

import ray_eval
from ray_eval.store.opening import open_store
from ray_eval.store.records import Member
from ray_eval.store.suites import ResolvedSuite, write_suites
from tests.support.pages import check_comparison, cut_off, said, written
from tests.support.recipes import DIFFICULTY, add_runs
from tests.support.stored import add_result


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = tmp_path_factory.mktemp("recipes")
    add_runs(out, "adam", [-0.03, 0.0, 0.04])
    add_runs(out, "muon", [0.01, -0.02], change=-0.4)
    add_runs(out, "one", [0.02])
    add_runs(out, "two", [0.03])
    written(out)
    return out


def test_it_ranks_recipes_and_draws_their_bands(page, out):
    page.open(out / "report.html", width=320)
    assert page.text(".finding").startswith("On c at step 200, the recipe runs/muon/step-* is best")
    assert cut_off(page) == []
    page.open(out / "report.html")
    labels = page.each("#training .legend button")
    assert labels[:2] == ["runs/muon/step-* (2 runs)", "runs/adam/step-* (3 runs)"]
    assert len(labels) == 4

    page.tab_to("#training .plot")
    page.press("ArrowRight")
    scores = ray_eval.open(out).latest.filter(recipe="runs/adam/step-*", step=100).collect()["bpb"]
    expected = f"{scores.mean():.4f} ({scores.min():.4f} to {scores.max():.4f})"
    assert page.each("#training .legend b")[1] == expected
    # A band is the only thing that is drawn so faintly over so many pixels.
    (faint,) = page.each(
        "#training canvas",
        """one.getContext("2d").getImageData(0, 0, one.width, one.height).data
            .filter((value, n) => n % 4 === 3 && value === 38).length""",
    )
    assert faint > 5000


def test_compare_opens_on_two_recipes_and_not_on_two_seeds(page, out):
    page.open(out / "report.html", view="compare")
    expected = "runs/muon-seed2/step-200 is better than runs/adam-seed1/step-200"
    assert page.text(".finding").startswith(expected)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        ("adam-seed1", "adam-seed3", "Neither seed is better"),
        ("adam-seed1", "muon-seed1", "beyond the seed noise"),
        ("adam-seed1", "one-seed1", "within the seed noise"),
        ("one-seed1", "two-seed1", "within the seed noise"),
    ],
)
def test_it_words_two_checkpoints_as_the_terminal_does(page, out, a, b, words):
    results = ray_eval.open(out).results.collect()
    sides = (results.filter(model=f"runs/{run}/step-200").row(0, named=True) for run in (a, b))
    check_comparison(page, out, *sides)
    assert words in page.text(".finding")


def test_it_plots_loss_against_size_on_a_log_scale(page, tmp_path):
    for name, size, luck in ("p-1m", 10**6, 1), ("p-10m", 10**7, 0.5), ("p-100m", 10**8, 0):
        add_result(tmp_path, name, DIFFICULTY + luck, parameters=size)
    add_result(tmp_path, "unknown", DIFFICULTY + 2)
    page.open(written(tmp_path))
    assert page.each("#sizes .legend button") == ["p-*"]
    assert "3 of 4 models are drawn." in page.text("#sizes figure")
    page.point(page.place("#sizes .u-over", 0.6))  # on a linear scale, this is nearest the largest
    assert page.text("#sizes .readout") == "parameters 10,000,000"
    assert page.text("#sizes .legend b").startswith("p-10m ")


def test_a_suite_has_one_table_in_which_names_stay_text(page, tmp_path):
    names = ["<b>[red]x|y", *(f"corpus-number-{n}" for n in range(9))]
    for name in names:
        for model, luck in ("good", 0), ("bad", 0.5):
            text = {"corpus": name, "corpus_fingerprint": name, "corpus_source": name}
            add_result(tmp_path, model, DIFFICULTY + luck, revision=model, **text)
    members = tuple(Member(corpus=name, corpus_fingerprint=name, measure="bpb") for name in names)
    write_suites(open_store(str(tmp_path)), [ResolvedSuite("all", members)])
    page.open(written(tmp_path))
    assert page.text(".finding").startswith("On the suite all, good is best")
    assert page.each("#leaderboard-1 th")[3:] == names
    headers = said(tmp_path, "show").partition("On <b>")[0]
    assert all(name in headers for name in names)
