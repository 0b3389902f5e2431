"""What `plan` foresees."""

import pytest
from transformers import AutoModelForCausalLM

import ray_eval
from ray_eval.engines.hardware import describe_hardware
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.report.costs import plan_report
from ray_eval.report.drawing import as_text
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


def previewed(tmp_path, records, tokenizer, **keys):
    job = runs.job_in(tmp_path, records, **keys)
    job["models"] = runs.without_weights(tmp_path / "model", tokenizer)
    with runs.using(uniform()):
        rows = dry_run(make_job(job))
    return job, as_text(plan_report(rows)).replace("• ", "")


def test_a_question_is_shown_with_each_choice_also_once_it_is_stored(tmp_path):
    question = {
        "id": "q7",
        "context": "A  b \n\x1b[1m⟦\tC: ",
        "choices": ["x y", "z"],
        "answer": "B",
    }
    job, told = previewed(tmp_path, [question], tiny.byte_tokenizer("eos"), context=64)
    shown = "A␣␣b␣↵\n<U+001B>[1m<U+27E6><U+0009>C:⟦␣z⟧\n1 · …⟦␣x y⟧\n2, right · …⟦␣z⟧\n"
    assert "Question q7 as" in told
    assert shown in told
    with runs.using(uniform()):
        ray_eval.run(job)
        assert shown in as_text(plan_report(dry_run(make_job(job)))).replace("• ", "")


def test_a_question_is_shown_as_it_is_cut(tmp_path):
    question = {"contexts": ["So then Ann", "So then Bob"], "ending": "won", "answer": 0}
    _, told = previewed(tmp_path, [question], tiny.byte_tokenizer("eos"), context=9)
    assert "cut to the context" in told
    assert "\nen Ann⟦␣won⟧\n1, right · …Ann⟦␣won⟧\n2 · …Bob⟦␣won⟧\n" in told


def test_a_chat_is_shown_in_its_template(tmp_path):
    tokenizer = tiny.byte_tokenizer("eos")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:\n{% endif %}"
    )
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "né \nb"}]
    _, told = previewed(tmp_path, [{"messages": turns}], tokenizer, context=64)
    eos = tokenizer.eos_token
    assert f"user:↵\nHi{eos}assistant:↵\n⟦né␣↵⟧\n⟦b{eos}⟧\n" in told


def test_plain_text_is_not_shown(tmp_path):
    assert "⟦" not in previewed(tmp_path, TEXTS, tiny.byte_tokenizer("eos"))[1]
