"""The text of the questions of lm-eval's tasks, in a comparison."""

import pytest

import ray_eval
from tests.lm_eval_tasks.conftest import job_of, write_task
from tests.support import tasks

QUIZ = [one | {"choices": list("xyz")} for one in tasks.quiz(24)]


@pytest.mark.long
def test_a_flipped_question_is_shown_without_its_examples(tmp_path, model, other):
    source = write_task(tmp_path, "quiz", QUIZ, num_fewshot=3, description="Pick one.\n\n")
    ray_eval.run(job_of([model, other], source, tmp_path / "out"))
    (flipped,) = ray_eval.compare(str(model), str(other), tmp_path / "out")["flipped"]
    assert len(flipped)
    for one in flipped:
        assert one["question"] == QUIZ[int(one["document_id"].split("/")[-1])]["context"]
