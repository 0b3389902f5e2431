import math

import numpy as np
import pytest
from scipy import stats

from tests.support.pages import said, written
from tests.support.recipes import DIFFICULTY
from tests.support.stored import add_result


def add_sweep(out, gains, model="m"):
    """Each gain is that of a doubling, in nats. Returns the losses at each context."""
    draw = np.random.default_rng(0)
    losses = [DIFFICULTY]
    for gain in gains:
        losses.append(losses[-1] - draw.normal(gain, 0.002, len(DIFFICULTY)))
    for number, own in enumerate(losses):
        windows = {"context": 8 << number, "stride": 4 << number, "full_context_share": 1.0}
        add_result(out, model, own, revision=model, **windows)
    return losses


def test_each_step_is_paired_and_the_finding_names_the_context_that_is_enough(tmp_path):
    losses = add_sweep(tmp_path, [0.2, 0.05, 0.003, 0.001])
    printed = said(tmp_path, "show")
    assert printed.startswith(
        "On c, m needs a context of 32 tokens: beyond it, up to 128, the gain"
    )
    low, high = np.array(stats.ttest_rel(losses[2], losses[1]).confidence_interval())
    assert f"({low / 4 / math.log(2):+.5f} – {high / 4 / math.log(2):+.5f})" in printed
    assert "bits per byte (95% interval" not in printed


@pytest.mark.parametrize(
    ("gains", "words"),
    [
        ([0.006, 0.006, 0.006], "needs a context of 32 tokens"),  # small gains add up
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
    assert page.text(".finding").startswith("On c, m needs a context of 16 tokens")
    assert [row[0] for row in page.rows("#leaderboard-1")] == ["8", "16", "32"]
