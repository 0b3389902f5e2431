"""The first screen says what to do, in the terminal, Markdown, the webhook and the page alike."""

import html
import json
import math
import re
from datetime import UTC, datetime

import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from ray_eval.cli.main import app
from ray_eval.report import cells
from ray_eval.report.blocks import table, unquoted
from ray_eval.report.drawing import print_blocks
from ray_eval.report.regressions import what_regressed
from ray_eval.steps import workloads
from ray_eval.store.columns import Interval
from ray_eval.store.records import Change, Flips
from tests.report.test_page_frontier import add_gate, add_run, candidate
from tests.support import runs, tiny
from tests.support.corpora import write_jsonl
from tests.support.engines import Formula
from tests.support.pages import cut_off, said, written
from tests.support.stored import add_result

RUNS = "a-run-with-a-long-name-lr3e-4", "a-run-with-more-code-lr6e-4", "a-run-that-ended-early"
BROKEN, REGRESSED, EARLIER = (
    f"runs/{run}/checkpoint-{step}" for run, step in zip(RUNS, (9000, 9000, 8000), strict=True)
)
HARM = 0.02  # in nats a digit
SCREEN = 24


class Fleet:
    """Each run learns. `REGRESSED` and `EARLIER` are worse on digits, which only `code` has."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        draw = np.random.default_rng(0)
        kinds = [("prose", 97, 123)] * 150 + [("code", 48, 58)] * 30
        texts = [(kind, draw.integers(*span, 8, np.uint8)) for kind, *span in kinds]
        records = [{"text": bytes(ids).decode(), "kind": kind} for kind, ids in texts]
        corpora = [
            {"source": str(write_jsonl(folder / name, own)), "name": name, "domain_field": "kind"}
            for name, own in (("mixed.jsonl", records), ("prose.jsonl", records[:100]))
        ]
        job = {"name": "nightly", "corpora": corpora, "watch": {"webhook_env": "HOOK"}}
        job |= {"models": {"source": str(folder / "runs/*/checkpoint-*"), "name": "runs"}}
        job |= {"engine": "torch", "device": "cpu", "executor": "local", "threads": 1}
        (folder / "job.yaml").write_text(json.dumps(job))

    def save(self, *names):
        for name in names:
            path = runs.without_weights(self.folder / name, tiny.byte_tokenizer("eos"), own=name)
            save_file({"weight": np.zeros(1)}, path / "model.safetensors")

    def night(self, *flags):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(workloads, "load_engine", self._engine)
            words = ["run", str(self.folder / "job.yaml"), "--out", str(self.out), *flags]
            return CliRunner().invoke(app, words, catch_exceptions=False)

    def _engine(self, spec):
        step = int(spec.model.rpartition("-")[2])
        level = 2 - min(step, 7000) / 1e4 - 0.1 * (RUNS[1] in spec.model)
        level *= math.nan if spec.model.endswith(BROKEN) else 1
        harm = HARM * spec.model.endswith((REGRESSED, EARLIER))
        engine = Formula(lambda ids: level + ids[1:] % 7 / 9 + harm * (ids[1:] < 58))
        engine.can_swap = False
        return engine


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Has run the night before, which found `EARLIER`."""
    fleet = Fleet(tmp_path_factory.mktemp("fleet"))
    fleet.save(*(f"runs/{run}/checkpoint-{n}000" for run in RUNS for n in (7, 8)))
    fleet.night()
    fleet.save(BROKEN, REGRESSED)
    return fleet


def first_screen(page):
    """The texts that can be read without scrolling."""
    is_seen = "one.getBoundingClientRect().bottom < innerHeight && one.innerText"
    return " ".join(
        filter(None, page.each(".opening :is(.finding, .points span, td, li)", is_seen))
    )


def squeezed(text):
    """Without what the media differ in: spaces, line breaks and Markdown's marks."""
    return re.sub(r"[\s`]|\*\*", "", text)


def test_a_night_opens_with_what_regressed_and_what_broke(page, fleet, webhook):
    ended = fleet.night()
    media = [ended.stdout, (fleet.out / "summary.md").read_text()]
    media.append(html.unescape(webhook.posts[-1]["text"]))
    file = written(fleet.out)
    for width in 1280, 320:
        page.open(file, width)
        media.append(first_screen(page))
        assert cut_off(page) == []
    phrases = [
        "1 alert from an earlier run still stands.",
        f"{REGRESSED} on mixed.jsonl. Perplexity rose by {math.expm1(HARM):.1%} (",
        f"in code, against runs/{RUNS[1]}/checkpoint-8000 (the one before).",
        f"{BROKEN} on mixed.jsonl",
    ]
    for medium in media:
        top = squeezed(medium).removeprefix("nightly:")[:800]
        assert top.startswith(squeezed("1 model regressed and 1 model could not be scored."))
        assert [phrase for phrase in phrases if squeezed(phrase) not in top] == []
        assert not re.search("isbest|ranksfirst", top)

    assert len(ended.stdout.splitlines()) <= SCREEN
    rows = ended.stdout.partition("─\n")[2].partition("\n\n")[0].splitlines()
    assert [row.split()[:2] for row in rows] == [[REGRESSED, "regressed"]]
    assert "context of" not in ended.stderr

    assert page.each(".tallies li")[:3] == ["1 regression", "1 not scored", "1 earlier regression"]
    assert page.each("#regressions h3 a") == [REGRESSED]
    assert page.each("#earlier h3 a") == [EARLIER]
    assert page.text("#earlier .reason").startswith("This is from an earlier run: nightly, 20")
    assert "step 9000 regressed" in page.text("#leaderboard-1")
    assert "; step 9000 could not be scored" in page.text("#leaderboard-1")
    page.click("#regressions .to-curve a")
    assert "code (regressed)" in page.each("#training select", "one.selectedOptions[0].text")


def test_a_regression_stays_in_sight_until_its_run_has_a_later_step(tmp_path):
    def openings(*flags):
        printed = " ".join(fleet.night(*flags).stdout.split())
        return printed, said(fleet.out, "show")

    fleet = Fleet(tmp_path)
    fleet.save(EARLIER.replace("8000", "7000"), EARLIER, BROKEN.replace("9000", "7000"))
    fleet.night()
    with (tmp_path / "mixed.jsonl").open("a") as corpus:
        corpus.write('\n{"text": "more", "kind": "prose"}\n')
    assert [text[:7] for text in openings()] == ["No new "] * 2

    fleet.save(BROKEN.replace("9000", "8000"))
    opening = (
        "No new regression. 1 alert from an earlier run still stands. New results: 2 no worse. "
        f"• regressed earlier: {EARLIER} on mixed.jsonl."
    )
    assert [text[: len(opening)] for text in openings()] == [opening] * 2
    assert [text[:7] for text in openings("--rescore")] == ["No new "] * 2

    fleet.save(EARLIER.replace("8000", "9500"))
    assert [text.count("regressed") for text in openings()] == [0, 0]


def add_job(out, job, status, outcome=None):
    add_run(
        out,
        [outcome] if outcome else [],
        status,
        job=job,
        failed=int(status == "failed"),
        regressions=0 if outcome else None,
    )


def test_what_other_jobs_left_is_named_until_it_is_mended(tmp_path):
    add_gate(tmp_path, {"c": {"small": candidate(1, 0.3)}})
    add_job(tmp_path, "first", "failed", {"model": "m", "outcome": "failed", "reason": "NaN"})
    add_job(tmp_path, "second", "interrupted")
    add_job(tmp_path, "third", "ok", {"model": "other"})
    printed = said(tmp_path, "show")
    assert printed.startswith("3 alerts from an earlier run still stand.")
    labels = re.findall("• (.*?) earlier:", printed)
    assert labels == ["interrupted", "failed", "gate unmet"]

    add_job(tmp_path, "third", "ok", {"model": "m"})
    assert "failed earlier" not in said(tmp_path, "show")


def test_a_gate_that_nobody_passes_opens_with_every_verdict(page, tmp_path):
    candidates = {
        "small": candidate(1, 0.3),
        "middle": candidate(2, 0.051),
        "big": candidate(3, 0.1),
    }
    add_gate(tmp_path, {"c": candidates})
    verdicts = [["small", "fail"], ["middle", "inconclusive"], ["big", "fail"]]
    for width in 1280, 320:
        page.open(written(tmp_path), width)
        assert page.text(".finding").startswith("No candidate passes.")
        assert [row[:2] for row in page.rows("#verdicts")] == verdicts
        assert (page.each(".opening .pass"), cut_off(page)) == ([], [])
        assert "ranks first" not in page.text(".opening")
    assert page.rows("#verdicts")[0][-1] == "KLD is 0.3, not ≤ 0.05"
    assert "KLD is how far" in page.text(".opening")
    assert said(tmp_path, "show").startswith("No candidate passes. middle is inconclusive.")


def test_a_candidate_is_judged_by_its_worst_corpus(tmp_path):
    first = {"a": candidate(1, 0.01), "b": candidate(2, 0.01)}
    add_gate(tmp_path, {"easy": first, "hard": first | {"a": candidate(1, 0.2)}})
    assert "a fail 11 MB 0.2 hard: KLD is 0.2, not ≤ 0.05 b pass 12 MB 0.01" in said(
        tmp_path, "show"
    )


def test_equal_scores_are_a_tie(tmp_path):
    add_result(tmp_path, "a", [2, 4] * 10)
    add_result(tmp_path, "b", [4, 2] * 10)
    bpb = 3 / 4 / math.log(2)
    assert said(tmp_path, "show").startswith(f"On c, a and b tie, with {bpb:.4f} bits per byte.")


@pytest.mark.parametrize(
    ("ratio", "p", "accuracy", "expected"),
    [
        (
            (1.05, 1.03, 1.07),
            1e-6,
            (0.02, -0.01, 0.05),
            "The perplexity of the right answers rose by 5.0% (3.0% to 7.0%) overall, against r "
            "(the one before). Accuracy did not regress: +2.00 points (-1.00 points – "
            "+5.00 points).",
        ),
        (
            (0.99, 0.97, 1.01),
            0.8,
            (-0.06, -0.09, -0.03),
            "Accuracy fell by 6.00 points (3.00 to 9.00) overall, against r (the one before).",
        ),
    ],
)
def test_a_tasks_regression_names_the_measure_that_moved(ratio, p, accuracy, expected):
    change = Change(
        **{"evaluation_id": "e", "model": "m", "reference": "r", "reference_id": "f"},
        **{"corpus": "c", "protocol": "task", "context": 8, "against": "previous"},
        **{"listed_at": datetime.now(UTC), "clusters": 500, "is_overall": True},
        ppl_ratio=Interval(*ratio),
        p_value=p,
        acc_delta=Interval(*accuracy),
        flips=Flips(acc_p_value=1e-4 if accuracy[0] < 0 else 0.2),
        min_change=0.01,
    )
    assert unquoted(" ".join(what_regressed([change]))) == expected


def test_a_wide_interval_of_a_share_has_two_decimals():
    estimate = Interval(0.25, 7e-9, 0.999999993)
    assert str(cells.measured(estimate, "confident_flip_rate")) == "25.00% (0.00% – 100.00%)"


def test_a_table_is_split_before_a_name_is_broken(capsys):
    headers = ["model", *["bits/byte", "95% interval"] * 3]
    print_blocks([table(headers, [[REGRESSED, *["1.2345", "1.2000 – 1.3000"] * 3]])])
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 100
    rows = [line.split() for line in lines if "1.2" in line]
    assert {row[0] for row in rows} == {REGRESSED}
    assert [word for row in rows for word in row[1:]] == ["1.2345", "1.2000", "–", "1.3000"] * 3
    assert all(row[-1] == "1.3000" for row in rows)
