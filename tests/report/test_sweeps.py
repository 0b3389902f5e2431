import math

import numpy as np
import pytest
from scipy import stats

import ray_eval
from tests.support.corpora import letters
from tests.support.pages import said, written
from tests.support.recipes import DIFFICULTY
from tests.support.stored import add_result


def add_sweep(out, gains, stride=4, **columns):
    """Each gain is that of a doubling, in nats. Returns the losses at each context."""
    draw = np.random.default_rng(0)
    losses = [DIFFICULTY]
    for gain in gains:
        losses.append(losses[-1] - draw.normal(gain, 0.002, len(DIFFICULTY)))
    for number, own in enumerate(losses):
        windows = {"context": 8 << number, "stride": stride << number, "full_context_share": 1.0}
        add_result(out, "m", own, revision="m", **windows, **columns)
    return losses


def test_each_step_is_paired_and_the_finding_names_the_context_that_is_enough(tmp_path):
    losses = add_sweep(tmp_path, [0.2, 0.05, 0.003, 0.001])
    printed = said(tmp_path, "show")
    assert printed.startswith(
        "On c, m gains surely less than 1% in perplexity from a context beyond 32 tokens, up to 128"
    )
    low, high = np.array(stats.ttest_rel(losses[2], losses[1]).confidence_interval())
    assert f"({low / 4 / math.log(2):+.5f} – {high / 4 / math.log(2):+.5f})" in printed
    assert "bits per byte (95% interval" not in printed


@pytest.mark.parametrize(
    ("gains", "words"),
    [
        ([0.006, 0.006, 0.006], "beyond 32 tokens"),  # small gains add up
        ([0.1, 0.05], "still gains at the longest context"),
        ([0.1, -0.3], "It is worse at 32 than at 16."),
    ],
)
def test_other_shapes(gains, words, tmp_path):
    add_sweep(tmp_path, gains)
    assert words in said(tmp_path, "show")


def test_the_page_opens_with_it(page, tmp_path):
    add_sweep(tmp_path, [0.2, 0.001])
    page.open(written(tmp_path))
    assert "from a context beyond 16 tokens" in page.text(".finding")
    assert [row[0] for row in page.rows("#leaderboard-1")] == ["8", "16", "32"]


def test_every_corpus_has_its_sweep_at_any_share_for_a_stride(tmp_path):
    for name in "abcdef":
        add_sweep(tmp_path, [0.2, 0.001], stride=2, corpus=name, corpus_fingerprint=name)
    assert said(tmp_path, "show").count("from a context beyond 16 tokens") == 6


@pytest.mark.parametrize(
    ("protocol", "words"),
    [("sliding", "gains surely less than 90%"), ("single-pass", "cannot be compared across")],
)
def test_a_job_gives_its_own_limit_and_says_if_its_contexts_differ_in_text(
    protocol, words, llama, tmp_path
):
    job = {"models": llama, "corpora": {"source": [letters(30 + n) for n in range(10)]}}
    job |= {"protocols": {"name": protocol, "context": [8, 16]}, "watch": {"min_change": 0.9}}
    ray_eval.run(job | {"engine": "torch", "executor": "local", "out": tmp_path})
    assert words in (tmp_path / "summary.md").read_text()
    assert words in said(tmp_path, "show")
