"""What `plan` foresees."""

import pytest
from transformers import AutoModelForCausalLM

import ray_eval
from ray_eval.engines.hardware import describe_hardware
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.report.blocks import as_text
from ray_eval.report.costs import plan_report
from ray_eval.spec.job_file import make_job
from tests.support import reference, runs, tiny
from tests.support.corpora import letters
from tests.support.engines import uniform

TEXTS = [letters(100), letters(31)]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_tokens_fed_and_the_memory(tmp_path, name, request):
    folder = request.getfixturevalue(name)
    (row,) = dry_run(make_job(runs.job_in(tmp_path, TEXTS) | {"models": folder}))
    windows = reference.windows("sliding", TEXTS, tiny.byte_tokenizer("eos"), 16)
    assert row["tokens_fed"] == sum(len(ids) for ids, _ in windows)
    assert row["flops"] == row["tokens_fed"] * row["flops_per_token"]
    if name == "llama":  # two layers' keys and values, 64 wide, for 16 tokens
        weights = AutoModelForCausalLM.from_pretrained(folder).num_parameters()
        assert row["memory_bytes"] == pytest.approx(4 * (weights + 2 * 2 * 64 * 16), rel=0.01)


def test_the_time_comes_from_this_hardware_alone(tmp_path, llama):
    def planned(**keys):
        job = runs.job_in(tmp_path, [letters(500)]) | {"models": llama} | keys
        rows = dry_run(make_job(job))
        return rows[0], as_text(plan_report(rows))

    assert "The store has seen nothing scored by torch float32 on" in planned()[1]
    engine = uniform()
    engine.hardware = describe_hardware("cpu", 1)
    with runs.using(engine):
        (seen,) = ray_eval.run(runs.job_in(tmp_path, TEXTS) | {"models": llama}).to_dicts()
    row, told = planned()
    seconds = seen["worker_seconds"] * row["tokens_fed"] / sum(len(w.ids) for w in engine.seen)
    assert (row["seconds"], row["worker_hours"] * 3600) == pytest.approx((seconds, seconds))
    assert "by what the store has seen" in told
    for other in {"threads": 2}, {"dtype": "bfloat16"}:
        assert planned(**other)[0]["worker_hours"] is None
