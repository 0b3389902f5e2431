import pytest
import ray
import torch

import ray_eval
from ray_eval.executors import faults
from ray_eval.steps import engine_choice
from tests.executors.conftest import TEXTS, check_sums
from tests.executors.ray.cluster.conftest import start
from tests.support import nodes, tiny
from tests.support.corpora import write_jsonl


def fleet(folder, count):
    return [
        tiny.save(folder / f"m{n}", "llama", tiny.byte_tokenizer("adds-bos"), seed=n)
        for n in range(count)
    ]


@pytest.fixture
def vllm_by_decree(monkeypatch):
    """These nodes' GPUs are only numbers, so the real vLLM would say that it cannot use them."""
    monkeypatch.setattr(
        engine_choice, "_obstacles", lambda evaluations, *_: [{}] * len(evaluations)
    )


@pytest.mark.usefixtures("vllm_by_decree")
@pytest.mark.long
def test_models_of_different_widths_run_side_by_side(job, script, add_node, tmp_path):
    add_node(cpus=4, gpus=4)
    widths = dict(zip(fleet(tmp_path, 5), [1, 2, 1, 1, 8], strict=True))
    job["models"] = [
        {"source": m, "engine_options": {"tensor_parallel_size": w}} for m, w in widths.items()
    ]
    job["corpora"].append(
        write_jsonl(tmp_path / "again.jsonl", [{"text": t, "id": 0} for t in TEXTS])
    )
    script.cues = {0: "hold", 1: "hold", 2: "hold"}
    running = start(job | {"engine": "vllm", "device": "gpu", "patience": 3})
    script.wait_for_hold(3)
    assert {load["model"] for load in script.events("load")} == {str(m) for m in list(widths)[:3]}
    script.release()

    with pytest.raises(
        ray_eval.EvaluationError, match="a node with 8 GPUs, and the largest has 4"
    ) as failure:
        running.result(300)
    assert len(failure.value.results) == 8
    check_sums(job["out"], failure.value.results)


@pytest.mark.usefixtures("vllm_by_decree")
@pytest.mark.long
def test_a_model_wider_than_any_node_spans_two_and_outlives_the_loss_of_one(
    job, script, add_node, llama, monkeypatch
):
    monkeypatch.setattr(faults, "MAX_TRIES", 1)
    both = {node.label: node for node in (add_node(gpus=1), add_node(gpus=1))}
    job["models"] = [{"source": llama, "engine_options": {"tensor_parallel_size": 2}}]
    script.cues = {2: "hold-then-die"}
    running = start(job | {"engine": "vllm", "device": "gpu"})
    del both[script.wait_for_hold()["node"]]
    (group,) = ray.util.placement_group_table().values()
    assert len(set(group["bundles_to_node_id"].values())) == 2
    nodes.end(*both.values())
    script.release()
    add_node(gpus=1)
    check_sums(job["out"], running.result(300))
    assert {g["state"] for g in ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.mark.long
def test_auto_passes_over_gpus_that_torch_cannot_use(job, script, add_node, capsys):
    if torch.cuda.is_available():
        pytest.skip("these nodes' GPUs would be real")
    add_node(gpus=1)  # as Ray reports of Apple's
    check_sums(job["out"], ray_eval.run(job | {"workers": 1}))
    assert "torch in float32 on the CPU" in capsys.readouterr().err


@pytest.mark.long
def test_a_model_is_loaded_once_for_all_its_corpora_and_after_all_tokenizing(job, script, tmp_path):
    job["models"] = fleet(tmp_path, 2)
    job["corpora"].append(write_jsonl(tmp_path / "other.jsonl", TEXTS[:3]))
    assert len(ray_eval.run(job | {"workers": 1, "protocols": ["sliding", "packed"]})) == 8
    loads = script.events("load")
    assert [load["model"] for load in loads] == [str(model) for model in job["models"]]
    assert loads[0]["pid"] == loads[1]["pid"]
    tokenized = list(job["out"].glob("cache/tokenized/*/corpus.json"))
    assert len(tokenized) == 4  # the two models share their tokenizer
    assert max(file.stat().st_mtime for file in tokenized) < loads[0]["at"]


@pytest.mark.parametrize("change", [{"can_swap": False}, {"swaps_fail": True}])
@pytest.mark.long
def test_a_fresh_engine_starts_where_a_swap_will_not_do(job, script, tmp_path, monkeypatch, change):
    monkeypatch.setattr(faults, "MAX_LOAD_TRIES", 1)
    vars(script).update(change)
    check_sums(job["out"], ray_eval.run(job | {"models": fleet(tmp_path, 2), "workers": 1}))
    assert len({load["pid"] for load in script.events("load")}) == 2


@pytest.mark.long
def test_a_slow_worker_does_not_hold_up_the_end(job, script):
    script.cues = {0: "hold"}  # and it is never released
    check_sums(job["out"], start(job | {"workers": 2}).result(300))
    assert script.scored_again() == 1


@pytest.mark.long
def test_shards_of_two_versions_are_never_mixed(job, script, monkeypatch):
    def claim_another_torch(*arguments):
        *others, installed = arguments
        return with_engine(*others, {"torch": installed["torch"] | {"torch": "0.0"}})

    with_engine = engine_choice._with_engine
    monkeypatch.setattr(engine_choice, "_with_engine", claim_another_torch)
    with pytest.raises(ray_eval.EvaluationError, match="Install the same on all"):
        ray_eval.run(job)
    assert not script.events("score")
