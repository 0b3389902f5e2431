"""The page as a reader uses it."""

import math
import re

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.analysis.regressions import ChangeFinder
from ray_eval.analysis.reviews import changes_in
from ray_eval.cli.main import app
from ray_eval.measures.divergence.verdicts import judge
from ray_eval.report.page.writing import page_of
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from ray_eval.store.records import Paired, PairedDomain, Result
from ray_eval.store.schemas import SCHEMAS
from tests.support import pages
from tests.support.pages import cut_off, written
from tests.support.stored import add_result

DOCUMENTS = 50
PLOT = "#training .u-over"


def night(store, rows, job="nightly", run="1"):
    finder = ChangeFinder(store, indexed_results(store))
    reviews = finder.review(list(map(Result.from_row, rows)), [None] * len(rows), 0.01)
    finder.save(changes_in(reviews), run)
    record = {"job": job, "status": "ok", "started_at": rows[0]["listed_at"]}
    store.write_table("runs", run, [pl.DataFrame([record], SCHEMAS["runs"])])


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Three series of 12 steps. The best one's last step is worse in four of five domains."""
    out, draw, rows = tmp_path_factory.mktemp("fleet"), np.random.default_rng(0), {}
    base = draw.normal(3, 0.5, DOCUMENTS)
    for series, offset in ("fast", 0), ("mid", 0.02), ("slow", 0.2):
        for step in range(100, 1300, 100):
            losses = base + offset + 100 / step + draw.normal(0, 0.002, DOCUMENTS)
            if (series, step) == ("fast", 1200):
                losses[:40] += 0.3
                losses[17] += 0.1
            name, tags = f"{series}/step-{step}", ["distilled"] * (series == "slow")
            rows[name] = add_result(out, name, losses, 5, series=series, step=step, tags=tags)
    night(open_store(str(out), writes=True), list(rows.values()))
    return written(out), rows


def test_a_leaderboard_names_the_best_checkpoint_and_its_paired_lead(page, fleet):
    file, rows = fleet
    (paired,) = ray_eval.compare("mid/step-1200", "fast/step-1100", file.parent).to_dicts()
    value, high, low = (-paired[f"bpb_delta{end}"] for end in ("", "_low", "_high"))
    sentence = (
        f"On c, fast/step-1100 is best, with {rows['fast/step-1100']['bpb']:.4f} bits per byte: "
        f"{value:.4f} lower than mid/step-1200, the best outside its series (95% paired interval "
        f"{low:.4f} to {high:.4f}). That is beyond chance. It speaks of these two checkpoints, not "
        "of how they were trained."
    )
    page.open(file)
    assert page.text(".finding") == "1 model regressed."
    assert (
        page.text("#leaderboard .reason") == f"{sentence} In the first's run, step 1200 regressed."
    )
    assert sentence in pages.said(file.parent, "show")

    first, second, _ = page.rows("#leaderboard")
    assert f"the last scored, step 1200, has {rows['fast/step-1200']['bpb']:.4f}" in first[1]
    # Their own intervals nearly coincide, and would read as a tie.
    assert rows["mid/step-1200"]["bpb_low"] < rows["fast/step-1100"]["bpb"] - 5 * value
    ratios = [1 / paired[f"ppl_ratio{end}"] for end in ("", "_high", "_low")]
    assert second[-1] == "{:.4f}\n{:.4f} to {:.4f}".format(*ratios)
    assert "Lower is better. Each series is shown by its best checkpoint. All 36" in page.text(
        "#leaderboard .note"
    )


@pytest.mark.parametrize(
    ("lead", "others", "words"),
    [
        (0.5, 0, "none is clearly best. The first is first,.*That is within chance"),
        (2.5, 0, "first is best.*That is beyond chance[.]"),
        (2.5, 6, "none is clearly best.*for this pair alone, but a tie .* all 8 models"),
    ],
)
def test_the_finding_allows_for_chance_and_for_the_number_of_models(tmp_path, lead, others, words):
    """`lead` is the t of the difference, over 50 documents."""
    noise = np.tile([0.07, -0.07], 25)  # so its standard error is 0.01
    add_result(tmp_path, "first", np.full(50, 3.0))
    for number in range(others + 1):
        add_result(tmp_path, f"m{number}", 3 + noise + lead / 100 + number)
    assert re.search(f"On c, {words}", pages.said(tmp_path, "show"))


def test_one_checkpoint_is_one_regression_with_its_domains_and_documents(page, fleet):
    file, _ = fleet
    page.open(file)
    assert page.each(".tallies li")[0] == "1 regression"
    (reason,) = page.each("#regressions .reason")
    changes = ray_eval.open(file.parent).changes.collect()
    assert reason.startswith("Perplexity rose by 26.4% (")
    assert "overall, against fast/step-1100 (the one before). It also regressed in d1 (" in reason
    assert sorted(re.findall(r"in (d\d)", reason)) == ["d0", "d1", "d2", "d3"]
    assert reason.endswith(
        f"significant after correcting for the run's {len(changes)} comparisons."
    )
    overall, *domains = page.rows("#regressions-1")
    assert (overall[0], sorted(row[0] for row in domains)) == ("overall", ["d0", "d1", "d2", "d3"])
    rise = math.exp(0.8 * 0.3 + 0.1 / 50 + 1 / 12 - 1 / 11) - 1
    assert float(overall[2].partition("%")[0]) == pytest.approx(100 * rise, abs=0.2)
    page.click("#regressions summary")
    assert page.rows("#regressions details")[0][:2] == ["17", "d1"]
    page.click("#regressions details .button")
    assert page.text(".finding").startswith("fast/step-1200 is worse than fast/step-1100")


def test_by_keyboard_a_model_is_found_and_read_and_two_are_compared(page, fleet):
    file, rows = fleet
    page.open(file)
    page.tab_to("nav a[href$=models]")
    page.press("Enter")
    assert len(page.rows("#results")) == 36
    page.tab_to("[type=search]")
    page.press(*"distilled")
    assert {row[1].partition("/")[0] for row in page.rows("#results")} == {"slow"}
    page.tab_to("th:nth-child(5) button")
    page.press("Enter")
    assert [row[4] for row in page.rows("#results")][:3] == ["100", "200", "300"]
    for _ in range(2):
        page.tab_to("td input")
        page.press(" ")
    listed, address = page.rows("#results"), page.evaluate("location.href")
    page.tab_to(".tray a")
    page.press("Enter")
    assert page.text(".finding").startswith("slow/step-200 is better than slow/step-100")

    page.load(address)
    assert (page.rows("#results"), page.each("td input", "one.checked")[:3]) == (
        listed,
        [True, True, False],
    )
    page.click("#results td a")
    early = rows["slow/step-100"]
    assert f"bits/byte\n{early['bpb']:.4f}\n{early['bpb_low']:.4f} to" in page.text(".scores")
    assert f"perplexity\n{early['ppl']:.2f}" in page.text(".scores")
    assert (len(page.rows("#own-domains")), page.each("#training .legend button")) == (5, ["slow"])


def test_a_table_of_the_summary_is_sorted_by_value_and_the_link_keeps_that(page, fleet):
    page.open(fleet[0])
    for _ in range(2):
        page.click("#leaderboard th:nth-child(1) button")
    page.load(page.evaluate("location.href"))
    ranks = [int(row[0].strip("=")) for row in page.rows("#leaderboard")]
    assert ranks == sorted(ranks, reverse=True) != sorted(map(str, ranks), reverse=True)


def test_a_curve_is_read_and_zoomed_by_pointer_and_by_keyboard(page, fleet):
    file, rows = fleet

    def read(across):
        page.point(page.place(PLOT, across))
        page.settle()
        return page.text("#training .readout")

    page.open(file)
    assert (read(0.01), read(0.99)) == ("step 100", "step 1,200")
    assert page.each("#training .legend b")[0].startswith(f"{rows['fast/step-1200']['bpb']:.4f} (")
    page.drag(page.place(PLOT, 0.44), page.place(PLOT, 0.74))
    page.click("#training .legend button")
    page.load(page.evaluate("location.href"))
    assert (read(0.01), read(0.99)) == ("step 600", "step 900")
    assert page.each("#training .legend button", "one.ariaPressed") == ["false", "true", "true"]

    page.point((1, 1))
    page.open(file)
    page.tab_to(".plot")
    page.press(*["ArrowRight"] * 3)
    assert page.text("#training .readout") == "step 300"
    page.press("+")
    assert "zoom=100%7E700" in page.evaluate("location.hash")
    page.press("0")
    assert "zoom" not in page.evaluate("location.hash")


@pytest.mark.parametrize("measure", ["bpb", "ppl"])
def test_the_curves_fill_their_chart(page, fleet, measure):
    page.open(fleet[0], training=measure)
    # The share of the plot's height between its highest and lowest pixel of any strong colour.
    (share,) = page.each(
        "#training canvas",
        """{
            const { data } = one.getContext("2d").getImageData(0, 0, one.width, one.height);
            const rows = [];
            for (let n = 0; n < data.length; n += 4) {
                if (Math.abs(data[n] - data[n + 2]) > 80) rows.push(n / 4 / one.width);
            }
            return (rows.at(-1) - rows[0]) / one.nextSibling.clientHeight;
        }""",
    )
    assert 0.8 < share < 1


def test_a_line_joins_only_like_results_and_tells_of_those_it_cannot_draw(page, tmp_path):
    for step, level in enumerate([3, 2.9, 2, 1.9, 800]):
        text = dict.fromkeys(["corpus_fingerprint", "text_fingerprint"], str(step < 2))
        add_result(tmp_path, f"s{step}", [level] * 10, series="s", step=step, **text)
    page.open(written(tmp_path), training="ppl")
    now, earlier = page.each("#training figure")
    assert ("No value to draw at step 4." in now, "earlier text" in now) == (True, False)
    assert "earlier text" in earlier


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    """Well within its limits overall, and too close to tell in one domain."""
    out = tmp_path_factory.mktemp("gated")
    a, b = (add_result(out, f"a-long-name/of-a-model-{n}", [3 + n / 1e3] * 10, 2) for n in (0, 1))

    def measured(ratio, margin):
        values = {
            "ppl_ratio": (ratio, margin),
            "kld": (9.58e-6, 1e-6),
            "top1_agreement": (0.9954, 1e-3),
        }
        ends = {"": 0, "_low": -1, "_high": 1}
        return {n + end: v + way * m for n, (v, m) in values.items() for end, way in ends.items()}

    domains = [measured(1, 0.001) | {"domain": "d0"}, measured(1.015, 0.01) | {"domain": "d1"}]
    domains = [
        one | {"tokens": n, "is_flagged": False} for one, n in zip(domains, (980, 20), strict=True)
    ]
    row = b | measured(1.005, 0.002) | {"comparison_id": "x", "is_noise_floor": False, "notes": []}
    row |= {"reference": a["model"], "reference_id": a["evaluation_id"], "candidate": b["model"]}
    row |= {f"reference_{name}": a[name] for name in ("protocol", "context", "engine", "dtype")}
    limits = {"*": ray_eval.Limits(max_ppl_ratio=1.02, max_kld=0.05)}
    gate = ray_eval.Gate(reference="r", min_top1_agreement=0.99, domains=limits)
    paired = [PairedDomain.from_row(row | domain) for domain in domains]
    verdict, checks, needed = judge(gate, Paired.from_row(row), paired)
    row |= {"verdict": verdict, "checks": [c.to_row() for c in checks], "tokens_needed": needed}
    store = open_store(str(out), writes=True)
    documents = [
        {"document_id": name, "domain": domain, "tokens": 9, "nll": nll, "reference_nll": 1.0}
        for name, domain, nll in (("x", "d0", 9.0), ("y", "d1", 2.0), ("z", "d1", 3.0))
    ]
    tables = {"comparison_documents": documents, "comparison_domains": domains, "worst_tokens": []}
    for name, rows in tables.items():
        store.write_table(name, "x", [pl.DataFrame(rows, SCHEMAS[name])])
    store.write_comparison(row)
    return written(out), row


def test_a_verdict_comes_with_the_check_that_decided_it(page, gated):
    file, _ = gated
    page.open(file, **{"gates-1-evidence.open": "yes"})
    # The interval must shrink until its end is at the limit, and d1 has 20 tokens.
    needed = math.ceil(20 * ((math.log(1.025 / 1.015) / math.log(1.02 / 1.015)) ** 2 - 1))
    assert page.text("#gates .reason") == (
        "The ppl ratio in d1, 1.0150 (1.0050 – 1.0250), leaves it open whether the limit of "
        f"≤ 1.0200 is met. To decide it takes about {needed} more tokens in d1."
    )
    assert page.text("#gates-1-2 h3") == "Domains that passed"
    assert {cells[0] for cells in page.rows("#gates-1-2")} == {"d0"}
    checks = [[*row[:3], row[3].split()[0][:8]] for row in page.rows("#gates-1")]
    assert checks[0][:3] == ["d1", "inconclusive", "ppl ratio"]
    assert (checks[2][2:], checks[3][3][:6]) == (["KLD", "9.58e-06"], "99.54%")
    assert [cells[0].split()[0][0] for cells in page.rows("#gates-1-1")] == ["z", "y"]


def test_at_320_pixels_nothing_is_cut_off(page, fleet, gated):
    views = [{"view": name} for name in ("summary", "models", "compare", "details")]
    views.append({"view": "model", "result": fleet[1]["mid/step-300"]["evaluation_id"]})
    for file, view in [(gated[0], {}), *((fleet[0], view) for view in views)]:
        unfolded = {f"{name}-1-evidence.open": "yes" for name in ("gates", "regressions")}
        page.open(file, 320, **view, **unfolded)
        assert page.each("td")
        assert cut_off(page) == []


def test_a_link_to_a_result_that_is_gone_says_so(page, fleet):
    for view in {"view": "model", "result": "gone"}, {"view": "compare", "a": "gone"}:
        page.open(fleet[0], **view)
        assert page.text("h2") == "Not in this report"


def test_an_empty_store_says_so(page, tmp_path):
    open_store(str(tmp_path), writes=True)
    page.open(written(tmp_path))
    assert ("no finished evaluation" in page.text("main"), page.each("section")) == (True, [])


def test_each_jobs_last_regressions_are_shown(tmp_path):
    store = open_store(str(tmp_path), writes=True)
    for run, job in enumerate(["first", "second"]):
        rows = [
            add_result(
                tmp_path, f"{job}-{n}", np.linspace(level, level + n / 99, 10), series=job, step=n
            )
            for n, level in enumerate([2, 3, 1])
        ]
        night(store, rows, job, str(run))
    sections = dict(re.findall('<section id="(.*?)">(.*?)</section>', page_of(store), re.S))
    found = [
        re.findall(r">(\w+-\d)</a>\s+<small>c ·", sections[key])
        for key in ("regressions", "earlier")
    ]
    assert found == [["second-1"], ["first-1"]]


@pytest.mark.parametrize("line", [["report"], ["query", "SELECT * FROM changes"]])
def test_a_damaged_file_is_named(tmp_path, line):
    add_result(tmp_path, "m", [3] * 10)
    (tmp_path / "changes/x").mkdir(parents=True)
    (tmp_path / "changes/x/000000.parquet").touch()
    ended = CliRunner().invoke(app, [*line, "--out", str(tmp_path)], catch_exceptions=False)
    assert (ended.exit_code, "changes/x/000000.parquet is damaged" in ended.stderr) == (1, True)
