"""Requests, log-probs and metrics against lm-eval's own run."""

from importlib.util import find_spec
from pathlib import Path

import polars as pl
import pytest

import ray_eval
from tests.conftest import needs_vllm
from tests.lm_eval_tasks.conftest import QUIZ, job_of, listing, rows, write_task, write_yaml
from tests.support import harness_data, tiny
from tests.support.harness_agreement import agreements, run_peer

FAMILIES = (
    *("sciq", "winogrande", "lambada_openai", "truthfulqa_mc2", "webqs", "mutual"),
    *("wikitext", "bhs_hindi", "kobest", "anli", "gpqa_main_zeroshot", "crows_pairs_english"),
)


CODE = """
import random
import numpy as np

def prompt(doc):
    return random.choice("abcdef") + doc["context"]

def some(doc, results):
    right = float(np.argmax([log_prob for log_prob, _ in results]) == doc["answer"])
    counts = doc["id"][-1] in "0123"
    return dict(acc=right if counts else -1, rest=right if counts else None, trimmed=results[0][0])

def counted(items):
    return np.mean([item for item in items if item is not None and item >= 0])

def trimmed(items):
    return np.mean(sorted(items)[len(items) // 4 :])
"""


def own_tasks(folder):
    filtering = listing("acc", "rest", aggregation="utils.counted")
    filtering += listing("trimmed", aggregation="utils.trimmed")
    with_empty = [QUIZ[0], *(one | {"choices": [*one["choices"], ""]} for one in QUIZ[1:])]
    brier = listing("brier_score", aggregation="brier_score", higher_is_better=False)
    metrics = listing("acc_mutual_info", "acc_bytes") + brier
    sources = [
        write_task(folder, "informed", metric_list=metrics),
        write_task(folder, "begun", gen_prefix="It is", description="On {{id}}.\n"),
        write_task(
            folder, "filtered", code=CODE, process_results="utils.some", metric_list=filtering
        ),
        write_task(folder, "random", doc_to_text="utils.prompt"),
        write_task(folder, "empty", with_empty),
    ]
    write_task(folder, "few", QUIZ[:5])
    write_task(folder, "many", QUIZ[5:])
    write_task(folder, "more", QUIZ[3:12])

    def averaging(is_by_size):
        return [{"metric": name, "weight_by_size": is_by_size} for name in ("acc", "acc_norm")]

    inner = {"group": "inner", "task": ["few", "many"], "aggregate_metric_list": averaging(False)}
    write_yaml(folder, "inner", inner)
    mixed = [averaging(True)[0], averaging(False)[1]]
    outer = {"group": "outer", "task": ["inner", "more"], "aggregate_metric_list": mixed}
    sources.append(write_yaml(folder, "outer", outer))
    return [source.removeprefix("lm-eval:") for source in sources]


def check(found, names):
    assert list(found) == list(names)
    for name, one in found.items():
        assert one.has_same_requests, name
        assert one.log_prob_error < 1e-4, name
        assert one.metrics, name
        assert not one.unlike_metrics, name


@pytest.mark.long
def test_its_own_tasks_groups_and_tags(tmp_path, model):
    harness_data.write(tmp_path, FAMILIES)
    peer = run_peer(model, FAMILIES)
    check(agreements(model, peer, tmp_path / "out"), FAMILIES)

    results = {row["corpus"]: row for row in rows(tmp_path / "out", "results").to_dicts()}
    for name in "truthfulqa_mc2", "kobest":
        assert results[name]["acc"] == pytest.approx(peer[name]["metrics"][name]["acc"], abs=1e-5)
    # Where lower is better, the accuracy by which models are ranked still rises with merit.
    stereotyped = peer["crows_pairs_english"]["metrics"]["crows_pairs_english"]["pct_stereotype"]
    assert results["crows_pairs_english"]["acc"] == pytest.approx(1 - stereotyped)
    assert results["wikitext"]["protocol"] == "lm-eval"
    assert results["wikitext"]["windows"] > results["wikitext"]["documents"]
    suites = {row["suite"]: row for row in rows(tmp_path / "out", "suites").to_dicts()}
    expected = peer["bhs_hindi"]["metrics"]["bhs_hindi"]["acc"]
    assert suites["bhs_hindi"]["score"] == pytest.approx(expected)
    assert suites["anli"]["members"] == ["anli_r1", "anli_r2", "anli_r3"]
    assert not any(name.startswith("bhs") for name in suites["tasks"]["members"])


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        pytest.param({"shots": 2}, ["--shots=2"], marks=pytest.mark.long),
        ({"shots": 2, "seed": 0, "chat_template": True}, ["--shots=2", "--seed=0", "--chat"]),
        pytest.param({"max_documents": 4}, ["--limit=4"], marks=pytest.mark.long),
        pytest.param({"engine": "vllm"}, [], marks=[pytest.mark.long, needs_vllm]),
    ],
)
def test_a_users_own_files(tmp_path, model, keys, flags):
    names = own_tasks(tmp_path / "own")
    peer = run_peer(model, names, f"--include-path={tmp_path / 'own'}", *flags)
    check(agreements(model, peer, tmp_path / "out", **keys), names)


@pytest.mark.long
def test_a_rolling_task_counts_the_words_of_its_empty_documents(tmp_path):
    model = tiny.save(tmp_path / "model", "gpt2", tiny.byte_tokenizer("eos"))
    records = [
        QUIZ[0] | {"context": text} for text in ("a b c", "", " ".join(map(str, range(30))), "")
    ]
    keys = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "context"}
    source = write_task(tmp_path, "own", records, doc_to_choice=None, metric_list=None, **keys)
    names = [source.removeprefix("lm-eval:")]
    peer = run_peer(model, names)
    check(agreements(model, peer, tmp_path / "out"), names)


def test_our_own_tasks_in_a_chat_template_are_scored_as_lm_evals_are(tmp_path, model):
    """Both take the first two examples, as lm-eval does where a task says `first_n`."""
    harness_data.write(tmp_path, ["winogrande", "lambada_openai", "mmlu"])
    known = {
        "winogrande": ("winogrande/default", "allenai/winogrande/winogrande_xl/validation"),
        "lambada": ("lambada/lambada_openai", "EleutherAI/lambada_openai/default/test"),
        "mmlu": ("mmlu/default/mmlu_anatomy", "cais/mmlu/anatomy/dev"),
    }
    names, corpora = [], []
    for task, (file, data) in known.items():
        records = pl.read_parquet(f"{data}.parquet").with_columns(subject=pl.lit("anatomy"))
        files = {split: str(tmp_path / f"{task}-{split}.jsonl") for split in ("train", "test")}
        records[:2].write_ndjson(files["train"])
        records[2:].write_ndjson(files["test"])
        config = {
            "include": str(Path(find_spec("lm_eval").origin).parent / "tasks" / f"{file}.yaml"),
            **{"dataset_path": "json", "dataset_name": None, "validation_split": None},
            **{"dataset_kwargs": {"data_files": files}, "fewshot_config": {"sampler": "first_n"}},
            **{"test_split": "test", "fewshot_split": "train"},
        }
        names.append(write_yaml(tmp_path, task, config).removeprefix("lm-eval:"))
        corpora.append({"source": files["test"], "task": task, "shots_from": files["train"]})
    peer = run_peer(model, names, "--shots=2", "--chat")
    keys = {"shots": 2, "chat_template": True}
    results = ray_eval.run(job_of(model, [one | keys for one in corpora], tmp_path / "out"))
    for name, result in zip(names, results.to_dicts(), strict=True):
        (samples,) = peer[name]["samples"].values()
        found = rows(tmp_path / "out", "choices", evaluation_id=result["evaluation_id"])["log_prob"]
        expected = [log_prob for sample in samples for log_prob in sample["log_probs"]]
        assert found.to_list() == pytest.approx(expected, rel=1e-5)
        assert result["corpus"].endswith("(2-shot, chat)")
