import json
import os

import pytest

import ray_eval
from tests.support import tasks, tiny
from tests.support.corpora import write_jsonl
from tests.support.harness_agreement import CHAT_TEMPLATE

CONTEXT = 256
QUIZ = tasks.quiz(24)
TASK = {
    "dataset_path": "json",
    "test_split": "test",
    "fewshot_split": "train",
    "output_type": "multiple_choice",
    "doc_to_text": "context",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
}


def listing(*names, **keys):
    usual = {"aggregation": "mean", "higher_is_better": True}
    return [{"metric": name} | usual | keys for name in names]


def write_task(folder, name, records=QUIZ, code=None, **keys):
    """Returns its source. A value that begins with `utils.` is a function of `code`."""
    folder.mkdir(exist_ok=True)
    splits = {"test": records, "train": tasks.quiz(8, seed=9)}
    files = {s: str(write_jsonl(folder / f"{name}-{s}.jsonl", own)) for s, own in splits.items()}
    config = TASK | {"task": name, "dataset_kwargs": {"data_files": files}} | keys
    config.setdefault("metric_list", listing("acc", "acc_norm"))
    if code:
        (folder / "utils.py").write_text(code)
    return write_yaml(folder, name, config)


def write_yaml(folder, name, config):
    text = json.dumps(config).replace('"utils.', '!function "utils.')
    (folder / f"{name}.yaml").write_text(text)
    return f"lm-eval:{folder / name}.yaml"


def job_of(models, corpora, out, **keys):
    how = {"engine": "torch", "device": "cpu", "executor": "local", "threads": 1}
    return {"models": models, "corpora": corpora, "out": out} | how | keys


def rows(out, table, **values):
    return getattr(ray_eval.open(out), table).filter(True, **values).collect()


def save_model(folder, seed=0, template=CHAT_TEMPLATE):
    tokenizer = tiny.byte_tokenizer("adds-bos")
    tokenizer.chat_template = template
    return tiny.save(folder, "llama", tokenizer, seed=seed, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setitem(os.environ, "HF_DATASETS_OFFLINE", "1")
    monkeypatch.setitem(os.environ, "HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.chdir(tmp_path)
