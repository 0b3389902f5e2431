"""Two nights of a fleet, with real models and a real HTTP server."""

import shutil
import sys

import peft
import pytest
import torch
import yaml
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.steps.scorer import Scorer
from tests.support import reference, tiny
from tests.support.corpora import letters, write_jsonl

TEXTS = [letters(60 + n) for n in range(12)]
CONVERTER = """
import pathlib, shutil, sys
source, target, log = map(pathlib.Path, sys.argv[1:])
log.open("a").write("converted\\n")
for file in (source / "state").iterdir():
    shutil.copy(file, target / file.stem)
"""


@pytest.fixture
def scored(monkeypatch):
    """The models, in the order in which they are loaded."""
    models, load = [], Scorer._load

    def noted(scorer, workload):
        models.extend([] if scorer.is_ahead(workload) else [workload.name])
        load(scorer, workload)

    monkeypatch.setattr(Scorer, "_load", noted)
    return models


def save(folder, sharpness):
    """A random model does the worse, the surer it is of itself."""
    model = tiny.model("llama")
    model.lm_head.weight.data *= sharpness
    model.save_pretrained(folder)
    tiny.byte_tokenizer("eos").save_pretrained(folder)


def test_a_night_scores_what_is_new_and_tells_what_got_worse(tmp_path, webhook, scored):
    write_jsonl(tmp_path / "c.jsonl", TEXTS)
    job = {
        "models": [{"source": "<!here>/step-*", "tags": ["big"]}],
        "corpora": "c.jsonl",
        "watch": {"fail_on_regression": True, "webhook_env": "HOOK"},
        "engine": "torch",
        "workers": 1,
        "out": "out",
    }
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump(job))
    run, opened = tmp_path / "<!here>", lambda: ray_eval.open(tmp_path / "out")

    def night():
        line = ["run", str(tmp_path / "fleet.yaml"), "--markdown", str(tmp_path / "night.md")]
        ended = CliRunner().invoke(app, line, catch_exceptions=False)
        row = opened().runs.sort("started_at").collect().row(-1, named=True)
        assert "hush-hush" not in ended.output + str(row)
        return (
            ended.exit_code,
            *(row[n] for n in ("scored", "reused", "failed", "waiting", "regressions")),
            row,
        )

    for step, sharpness in (100, 1), (200, 0.5), (300, 0.9):
        save(run / f"step-{step}", sharpness)
    weights = (late := run / "step-300/model.safetensors").read_bytes()
    late.write_bytes(weights[:-1])
    shutil.copytree(run / "step-100", run / "step-50")
    (run / "step-50/config.json").write_text("{")
    *counts, row = night()
    assert counts == [1, 2, 0, 1, 1, 0]
    assert (row["job"], row["status"], row["webhook"]) == ("fleet", "failed", "posted")
    assert row["tokens"] == 2 * sum(map(len, TEXTS))
    assert row["worker_hours"] * 3600 >= row["tokens"] / row["tokens_per_second"] > 0
    reasons = dict(opened().outcomes.select("model", "reason").collect().rows())
    assert reasons["<!here>/step-300"] == "model.safetensors is truncated"
    assert "no readable config.json" in reasons["<!here>/step-50"]
    assert scored == ["<!here>/step-200", "<!here>/step-100"]

    late.write_bytes(weights)
    shutil.copy(run / "step-100/config.json", run / "step-50")
    *counts, row = night()
    assert counts == [3, 1, 3, 0, 0, 1]
    sums = [
        sum(reference.evaluate(run / f"step-{n}", "sliding", TEXTS, tiny.LIMIT)) for n in (200, 300)
    ]
    ratio = torch.tensor((sums[1] - sums[0]) / sum(map(len, TEXTS))).exp().item()
    flagged = opened().changes.filter("is_regression").collect()
    assert flagged.select("step", "against").rows() == [(300, "previous"), (300, "best")]
    assert flagged["ppl_ratio"].to_list() == pytest.approx([ratio] * 2, rel=1e-5)
    summary, posted = (tmp_path / "night.md").read_text(), webhook.posts[-1]["text"]
    assert summary == (tmp_path / "out/summary.md").read_text()
    assert f"{ratio - 1:+.1%}" in summary
    assert "&lt;!here&gt;/step-300" in posted
    assert "<" not in posted

    # A name that goes to other weights, and back, while the webhook is down.
    webhook.status = 404
    shutil.copy(run / "step-200/model.safetensors", late)
    *counts, row = night()
    assert (counts, row["webhook"]) == ([0, 0, 4, 0, 0, 0], "it answered with status 404")
    assert opened().history.filter(step=300).collect()["nll"].to_list() == pytest.approx(sums[::-1])
    late.write_bytes(weights)
    assert night()[0] == 3
    (latest,) = opened().latest.filter(step=300).collect().to_dicts()
    assert (latest["nll"], latest["tags"]) == (pytest.approx(sums[1]), ["big"])
    assert night()[:-1] == (0, 0, 4, 0, 0, 0)


@pytest.mark.long
def test_adapters_and_checkpoints_that_need_converting(job, gpt2, tmp_path):
    write_jsonl(job["corpora"][0], TEXTS)
    settings = peft.LoraConfig(
        target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    adapted = peft.get_peft_model(tiny.model("gpt2"), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    other = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    peft.get_peft_model(tiny.model("gpt2", num_hidden_layers=3), other).save_pretrained(
        tmp_path / "unfit"
    )

    (state := tmp_path / "raw; $(x)/iter_0007/state").mkdir(parents=True)
    for file in gpt2.iterdir():
        shutil.copy(file, state / f"{file.name}.raw")
    (tmp_path / "raw; $(x)/iter_0008").mkdir()
    (tmp_path / "raw; $(x)/iter_0008/junk").write_text("junk")
    (tmp_path / "convert.py").write_text(CONVERTER)
    command = f"{sys.executable} convert.py {{source}} {{target}} log"
    job["models"] = [
        {"source": tmp_path / "raw*/iter_*", "convert": command, "code": tmp_path, "name": "raw"},
        *({"source": tmp_path / n, "base": gpt2, "name": n} for n in ("adapter", "unfit")),
    ]
    with pytest.raises(ray_eval.EvaluationError) as raised:
        ray_eval.run(job | {"workers": 1})
    assert "iter_0008: its convert command ended with status 1: FileNotFoundError" in str(
        raised.value
    )
    assert "of the adapter's weights do not fit" in str(raised.value)
    converted, merged = raised.value.results.to_dicts()
    windows = reference.windows("sliding", TEXTS, tiny.byte_tokenizer("eos"), tiny.LIMIT)
    assert merged["nll"] == pytest.approx(sum(reference.losses(adapted, windows)), rel=1e-5)
    assert converted["nll"] == pytest.approx(
        sum(reference.evaluate(gpt2, "sliding", TEXTS, tiny.LIMIT))
    )
    assert merged["nll"] != pytest.approx(converted["nll"], rel=1e-3)
    assert (converted["step"], converted["series"]) == (7, "raw/raw; $(x)/iter_*")

    shutil.rmtree(tmp_path / "raw; $(x)/iter_0008")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
        assert len(ray_eval.run(job | {"models": job["models"][:2]})) == 2
    assert (tmp_path / "log").read_text().count("converted") == 2
