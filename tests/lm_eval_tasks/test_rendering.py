"""What is rendered again, what gets a new id, and what is refused."""

import json
import os
import subprocess
import sys

import pytest

import ray_eval
from ray_eval import InputError
from ray_eval.corpus.lm_eval import harness
from ray_eval.corpus.lm_eval.exchange import Settings
from ray_eval.executors.ray.submission import _pack
from ray_eval.spec.job_file import make_job, read_job
from tests.lm_eval_tasks.conftest import QUIZ, job_of, listing, rows, write_task, write_yaml
from tests.support import harness_data
from tests.support.corpora import write_jsonl

CODE = """
from pathlib import Path

def tidy(text):
    return text + "{tidied}"

def process(data):
    return data.map(lambda row: dict(context=tidy(row["context"])))

def prompt(doc):
    with open(Path(__file__).with_name("calls.log"), "a") as log:
        log.write(".")
    return Path(__file__).with_name("intro.txt").read_text() + doc["context"]

def results(doc, results):
    return dict(sure=float(results[doc["answer"]][0] > {bar}))
"""


def test_requests_are_rendered_again_only_after_a_change(tmp_path, model, other):
    out = tmp_path / "out"  # in the task's folder
    functions = {
        "process_docs": "utils.process",
        "doc_to_text": "utils.prompt",
        "process_results": "utils.results",
    }
    code = CODE.format(tidied="", bar=-20)
    source = write_task(tmp_path, "own", code=code, metric_list=listing("sure"), **functions)
    (tmp_path / "intro.txt").write_text("A ")

    def run(model):
        """Returns the result, and whether every question's prompt was written."""
        (tmp_path / "calls.log").write_text("")
        (result,) = ray_eval.run(job_of(model, source, out)).to_dicts()
        return result, len((tmp_path / "calls.log").read_text()) >= len(QUIZ)

    first, was_rendered = run(model)
    assert was_rendered
    (tmp_path / "job.yaml").write_text("models: another")
    second, was_rendered = run(other)
    assert not was_rendered
    assert second["corpus_fingerprint"] == first["corpus_fingerprint"]

    (tmp_path / "utils.py").write_text(f"# A remark.\n{code}")
    again, was_rendered = run(model)
    assert was_rendered
    assert again["created_at"] == first["created_at"]

    def edit_data():
        file = tmp_path / "own-test.jsonl"
        stat = file.stat()
        write_jsonl(file, [one | {"context": one["context"].upper()} for one in QUIZ])
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    losses = {first["nll"]}
    for edit in (
        lambda: (tmp_path / "intro.txt").write_text("B "),
        lambda: (tmp_path / "utils.py").write_text(CODE.format(tidied="?", bar=-20)),
        edit_data,
    ):
        edit()
        result, _ = run(model)
        assert result["nll"] not in losses
        losses.add(result["nll"])

    # A changed metric is a new result, from the log-probs that are stored.
    (tmp_path / "utils.py").write_text(CODE.format(tidied="?", bar=-900))
    lenient, _ = run(model)
    assert result["metrics"][0]["value"] < lenient["metrics"][0]["value"] == 1
    assert rows(out, "runs").sort("started_at")["tokens"][-1] == 0
    assert len(rows(out, "latest", model=str(model))) == 1
    with pytest.raises(InputError, match="share no document"):
        ray_eval.compare(result["evaluation_id"], lenient["evaluation_id"], out=out)


def test_an_edit_to_an_included_file_or_to_an_aggregations_helper_gives_a_new_result(
    tmp_path, model
):
    code = "import helper\ndef total(items):\n    return helper.FACTOR * sum(items)"
    folder = tmp_path / "task"
    write_task(folder, "base", code=code, metric_list=listing("acc", aggregation="utils.total"))
    template = (folder / "base.yaml").rename(folder / "_template")
    (folder / "en").mkdir()
    source = write_yaml(folder / "en", "own", {"include": "../_template", "task": "own"})
    (tmp_path / "helper.py").write_text("FACTOR = 1")

    def run():
        return ray_eval.run(job_of(model, source, tmp_path / "out")).row(0, named=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        first = run()
        (tmp_path / "helper.py").write_text("FACTOR = 100")
        assert run()["metrics"][0]["value"] == 100 * first["metrics"][0]["value"] > 0
        template.write_text(template.read_text().replace('"context"', '"Q {{context}}"'))
        assert run()["nll"] != first["nll"]


@pytest.fixture(scope="module")
def lm_eval(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        return harness.Harness()


def render(lm_eval, source, shots=None):
    loaded = lm_eval.load(source.removeprefix("lm-eval:"), Settings(shots, 1234, False, None))
    return [lm_eval.render(one) for one in loaded]


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("bolq", "no task, group or tag 'bolq'. The nearest names: boolq"),
        ("ARC-Easy", "The nearest names: arc_easy"),
        ("gsm8k", "lm-eval:gsm8k: gsm8k generates text"),
        ("truthfulqa", "truthfulqa_gen generates text.* lm-eval:truthfulqa_mc1"),
        ("leaderboard", "generates text"),
        ("boolq", r"lm-eval:boolq: cannot load its data set aps/super_glue \("),
        ("mmlu_stem", r"lm-eval:mmlu_stem, in mmlu_\w+: cannot load its data set cais/mmlu"),
        ("/absent/task.yaml", "/absent/task.yaml: no such file"),
    ],
)
def test_a_name_that_cannot_be_scored(lm_eval, name, told):
    with pytest.raises(InputError, match=told):
        render(lm_eval, name)


RAISING = (
    "def fine(doc):\n    return doc['context']\ndef broken(doc, *_):\n    return doc['absent']"
)


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"doc_to_text": "utils.broken"}, r"own.*utils.py, line 4 \(KeyError: 'absent'\)"),
        ({"process_results": "utils.broken"}, r"own.*utils.py, line 4 \(KeyError: 'absent'\)"),
        ({"doc_to_text": "utils.other"}, "own.*has no function 'other'"),
        ({"doc_to_text": "{{absent}}"}, "own.*'absent' is undefined"),
        ({"dataset_kwargs": {"data_files": "absent.jsonl"}}, "own.*cannot load its data set"),
        ({"output_type": "generate_until"}, "own generates text"),
        ({"group": ["labs"]}, "own.yaml is neither a task nor a group"),
        ({"unsafe_code": True}, "own is marked with unsafe_code"),
        ({"filter_list": [{"name": "a", "filter": []}]}, "own has a filter_list"),
    ],
)
def test_a_task_of_ones_own_that_cannot_be_scored(lm_eval, tmp_path, keys, told):
    with pytest.raises(InputError, match=told):
        render(lm_eval, write_task(tmp_path, "own", code=RAISING, **keys))


def test_a_group_names_a_member_that_is_not_known(lm_eval, tmp_path):
    source = write_yaml(tmp_path, "all", {"group": "all", "task": ["piqa", "helaswag"]})
    with pytest.raises(InputError, match=r"helaswag is not known.*nearest names: hellaswag"):
        render(lm_eval, source)


def test_a_data_sets_script_is_not_run(lm_eval, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/data.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    keys = {"dataset_path": str(tmp_path / "data"), "dataset_kwargs": {"trust_remote_code": True}}
    with pytest.raises(InputError, match="script is never run"):
        render(lm_eval, write_task(tmp_path, "own", **keys))
    assert not (tmp_path / "ran").exists()


def test_a_tasks_own_shots_hold_unless_the_job_gives_a_number(lm_eval, tmp_path):
    source = write_task(tmp_path, "own", num_fewshot=3)
    for shots, expected in (None, 3), (0, 0), (1, 1):
        ((content, _),) = render(lm_eval, source, shots)
        assert json.loads(content.splitlines()[0])["contexts"][0].count("\n\n") == expected


def test_an_edit_to_a_data_sets_folder_is_seen(tmp_path):
    contents = []
    for questions in 2, 3:
        harness_data.write(tmp_path / f"{questions}", ["piqa"], questions)
        file = "baber/piqa/default/validation.parquet"
        if questions == 2:
            harness_data.write(tmp_path, ["piqa"], questions)
        (tmp_path / file).write_bytes((tmp_path / f"{questions}" / file).read_bytes())
        ((content, _),) = render(harness.Harness(), "piqa")
        contents.append(len(content.splitlines()))
    assert contents == [2, 3]


def test_its_defaults_outlast_a_job_file_and_a_submission(tmp_path):
    corpora = ["lm-eval:piqa", {"source": "lm-eval:own/a.yaml", "shots": 0, "seed": 0}]
    (tmp_path / "job.yaml").write_text(json.dumps({"models": "m", "corpora": corpora, "out": "o"}))
    (tmp_path / "sent").mkdir()
    _pack(read_job(tmp_path / "job.yaml"), tmp_path / "sent")
    sent = [(c.source, c.shots, c.seed) for c in read_job(tmp_path / "sent/job.yaml").corpora]
    assert sent == [("lm-eval:piqa", None, 1234), (f"lm-eval:{tmp_path}/own/a.yaml", 0, 0)]


def test_a_key_that_reads_files_is_refused():
    with pytest.raises(InputError, match="split cannot be set for a task of lm-eval"):
        make_job({"models": "m", "corpora": {"source": "lm-eval:piqa", "split": "train"}})


def test_without_the_extra_only_its_tasks_are_refused(tmp_path, model):
    file = write_jsonl(tmp_path / "quiz.jsonl", QUIZ)
    script = f"""
import importlib.metadata as metadata, sys, ray_eval
version = metadata.version
metadata.version = lambda name: version("absent" if name == "lm_eval" else name)
sys.modules["lm_eval"] = None
print(ray_eval.run({job_of(str(model), str(file), "out")!r})["questions"].item())
ray_eval.run({job_of(str(model), "lm-eval:piqa", "out")!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == str(len(QUIZ))
    assert "Install the extra ray-eval[lm-eval]" in done.stderr.splitlines()[-1]
