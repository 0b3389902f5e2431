"""A task in the page, beside a text."""

import pytest

from ray_eval.store.opening import open_store
from tests.report.test_page_comparisons import Answering
from tests.report.test_page_curves import BASE, add_regressions, marks
from tests.support import sampled, tasks
from tests.support.engines import scrambled_loss
from tests.support.pages import choose, written
from tests.support.stored import add_result

QUIZ = [one | {"kind": "k"} for one in tasks.quiz(20, length=4)]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Step 1 regressed only in a suite, step 2 in its loss, and step 3 in its accuracy."""
    bench = sampled.Bench(tmp_path_factory.mktemp("task"), QUIZ)
    first, second, third = (
        bench.run(
            f"s-{step}",
            step,
            engine=Answering(lambda ids, step=step: scrambled_loss(ids + step)),
            model={"series": "s", "step": step},
        )
        for step in (1, 2, 3)
    )
    for n in 1, 2:
        add_result(bench.out, f"m{n}", BASE + n, corpus="text")
    store = open_store(str(bench.out), writes=True)
    for changes in store.files_of("changes"):
        store.delete(changes)
    sure = {"acc_p_value": 1e-9}
    add_regressions(
        bench.out,
        (first, sure | {"acc_delta": -0.2, "suite": "all"}),
        (second, sure | {"acc_delta": 0.2}),
        (third, sure | {"acc_delta": -0.2, "ppl_ratio": 0.9, "p_value": 0.9}),
    )
    return written(bench.out)


def test_only_the_measure_that_moved_is_ringed(page, file):
    page.open(file)
    loss, share, accuracy = (places for _, places in marks(page))
    assert (loss, share, accuracy) == ([0.5], [], [1])


def test_a_flipped_question_has_its_text(page, file):
    page.open(file, view="compare")
    shown = {row[0] for row in page.rows("#flipped")}
    asked = {
        f"{one['context']}\n{one['id']} · answer: {one['choices'][one['answer']]}" for one in QUIZ
    }
    assert shown
    assert shown <= asked


def test_a_sort_stays_with_its_measure(page, file):
    page.open(file, view="models")
    titles = page.each("#results th")
    page.click(f"#results th:nth-child({titles.index('bits/byte') + 1}) button")
    choose(page, "board", "text")
    assert "accuracy" in set(titles) - set(page.each("#results th"))
    assert page.each("[aria-sort]", "one.textContent") == ["bits/byte"]


def test_a_text_and_a_task_cannot_be_ticked_together(page, file):
    page.open(file, view="models")
    assert [row[1] for row in page.rows("#results")][3:] == ["m1", "m2"]
    for row, ticked in (1, [1]), (4, [4]), (5, [4, 5]):
        page.click(f"#results tr:nth-child({row}) input")
        boxes = page.each("#results td input", "one.checked")
        assert [n for n, is_ticked in enumerate(boxes, 1) if is_ticked] == ticked
        assert len(page.each(".tray a")) == len(ticked) - 1
