import math

import numpy as np
import pytest

from ray_eval.files import Location
from ray_eval.nightly.changes import Changes
from ray_eval.stats.changes import change, regressions
from ray_eval.store.index import indexed_results
from ray_eval.store.store import Store
from tests.support.stored import add_result

MODELS, DOMAINS, DOCUMENTS, SIGMA, SIZE = 50, 20, 200, 0.02, 0.01


def simulated_nights(nights, seed):
    """Yields whether a night alarms falsely, and whether it finds a 2% rise in one domain."""
    draw = np.random.default_rng(seed)
    tokens = draw.lognormal(6, 0.7, DOMAINS * DOCUMENTS).round()
    losses, numbers = draw.normal(3, 0.5, len(tokens)), np.arange(len(tokens))
    parts = [slice(None), *(slice(at, at + DOCUMENTS) for at in numbers[::DOCUMENTS])]
    for _ in range(nights):
        changes = []
        for model in range(MODELS):
            differences = draw.normal(0, SIGMA, len(tokens))
            differences[:DOCUMENTS] += math.log(1.02) * (model == 0)
            spans = {"document": numbers, "tokens": tokens, "nll": (losses + differences) * tokens}
            spans |= {"reference_nll": losses * tokens, "bytes": tokens, "reference_bytes": tokens}
            changes += [
                change({name: sums[part] for name, sums in spans.items()}) for part in parts
            ]
        # As many tests as three references make.
        flags = regressions(changes * 3, SIZE)[: len(changes)]
        yield any(flags[2:]), flags[1], any(regressions(changes[2:], 0)[len(parts) :])


def test_false_alarms_are_rare_and_a_rise_in_one_domain_is_found():
    false_alarms, found, without_a_size = np.mean(list(simulated_nights(100, seed=0)), axis=0)
    assert false_alarms <= 0.05
    assert found >= 0.9
    assert without_a_size <= 0.1  # the correction alone holds at about 5%


def changes_of(out, result, baseline=None):
    store = Store(Location.parse(str(out)))
    changes = Changes(store, indexed_results(store), pytest.fail)
    changes.keep(rows := changes.find([(result, baseline)], SIZE), "run")
    return rows


def test_slow_decay_in_one_domain_shows_against_its_best_and_against_a_baseline(tmp_path):
    draw = np.random.default_rng(0)
    base = draw.normal(3, 0.5, 60)
    add_result(tmp_path, "other tokenizer", base - 0.1, domains=2, tokens=50)
    add_result(tmp_path, "other text", base - 1, series="s", step=0, corpus_fingerprint="g")
    for step in range(1, 5):
        losses = base + np.repeat([0.006 * step, -0.05 * step], 30) + draw.normal(0, 1e-3, 60)
        last = add_result(tmp_path, f"s{step}", losses, domains=2, series="s", step=step)
    add_result(tmp_path, "s5", base - 1, domains=2, series="s", step=5)

    rows = changes_of(tmp_path, last, "other tokenizer")
    assert len(rows) == 9
    flagged = {
        (r["against"], r["reference"], r["domain"]): r["ppl_ratio"]
        for r in rows
        if r["is_regression"]
    }
    assert flagged == pytest.approx(
        {
            ("best", "s1", "d0"): math.exp(0.018),
            ("baseline", "other tokenizer", "d0"): math.exp(0.124),
        },
        abs=1e-3,
    )
    assert changes_of(tmp_path, last, "other tokenizer") == []


def test_a_large_change_that_is_not_sure_is_no_regression(tmp_path):
    add_result(tmp_path, "m", [3.0] * 10)
    previous, _ = changes_of(tmp_path, add_result(tmp_path, "m", [3.0] * 9 + [4.0]))
    assert (previous["ppl_ratio"], previous["is_regression"]) == (
        pytest.approx(math.exp(0.1)),
        False,
    )
