import json
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from ray_eval.check import run
from ray_eval.check.cases import Outcome, judge
from ray_eval.cli.main import app
from ray_eval.engines import catalog, head
from ray_eval.measures.divergence import kld
from tests.conftest import REPOSITORY, needs_vllm

# The last is what needs pydantic, which only some versions of Typer bring along.
ABSENT = "ray", "vllm", "polars", "gguf", "playwright", "ray_eval.spec.job"
WITHOUT_THEM = f"""
import importlib.metadata, sys
sys.modules.update(dict.fromkeys({ABSENT}))
version = importlib.metadata.version
is_absent = lambda name: "vllm" in name or "llama" in name
importlib.metadata.version = lambda name: version("absent" if is_absent(name) else name)
"""


@pytest.fixture
def check(monkeypatch):
    """In this process, and on torch alone."""
    monkeypatch.setattr(run, "ask_alone", lambda question, _: question())
    installed = {"torch": catalog.installed()["torch"]}
    monkeypatch.setattr(catalog, "installed", lambda: installed)
    return lambda *flags: CliRunner().invoke(app, ["check", *map(str, flags)])


def statuses(ended, dtype):
    rows = [row for row in json.loads(ended.stdout) if row["engine"] == "torch"]
    return {(r["path"], r["status"]) for r in rows if r["dtype"] == dtype}


def test_every_path_agrees_on_the_tiny_models(check):
    ended = check("--json")
    assert ended.exit_code == 0
    for dtype in "float32", "bfloat16", "float16":
        assert statuses(ended, dtype) == {(p, "ok") for p in ("tiled head", "confidence", "gate")}
    timed = [row for row in json.loads(ended.stdout) if "weight swap" in row["fast_paths"]]
    assert len(timed) == 6
    assert all(row["tokens_per_second"] > 0 and row["peak_bytes"] > 1e6 for row in timed)


def test_a_wrong_divergence_is_a_mismatch_of_the_gate_alone(check, monkeypatch):
    compare = kld.compare

    def a_little_off(*arguments):
        found = compare(*arguments)
        return found | {"kld": found["kld"] * 1.05}

    monkeypatch.setattr(kld, "compare", a_little_off)
    ended = check("--json")
    assert ended.exit_code == 1
    expected = {("tiled head", "ok"), ("confidence", "ok"), ("gate", "mismatch")}
    assert statuses(ended, "float32") == expected


def test_a_users_model_is_checked_and_a_fault_is_named(check, llama, monkeypatch):
    ended = check("--model", llama)
    assert (ended.exit_code, "All 9 checks that could run agree" in ended.stdout) == (0, True)
    monkeypatch.setattr(head.RunningSoftmax, "merge", lambda *_: 1 / 0)
    ended = check("--model", llama)
    assert ended.exit_code == 1
    assert "torch in float32, failed: ZeroDivisionError" in ended.stdout


def test_what_is_no_model_is_refused(check):
    ended = check("--model", "./absent")
    assert (ended.exit_code, "not a folder" in ended.stderr) == (2, True)


@pytest.mark.parametrize(
    ("found", "rounded", "status"),
    [
        (0.02, 0.01, "ok"),
        (0.04, 0.01, "mismatch"),
        (np.nan, 0, "mismatch"),
        (1, np.nan, "skipped"),
    ],
)
def test_the_limit_follows_transformers_own_rounding(found, rounded, status):
    outcomes = (Outcome("", {"logprob": np.full(4, value)}) for value in (found, 0.0, rounded))
    assert judge(*outcomes)["status"] == status


@needs_vllm
@pytest.mark.long
def test_the_whole_command_on_both_engines_with_no_network():
    line = [sys.executable, "-m", "ray_eval", "check", "--json"]
    rows = json.loads(subprocess.check_output(line, env=os.environ | {"HF_HUB_OFFLINE": "1"}))
    on_vllm = {
        (r["dtype"], r["path"]) for r in rows if (r["engine"], r["status"]) == ("vllm", "ok")
    }
    paths = "tiled head", "confidence", "gate", "prompt log-probs"
    assert on_vllm >= {(dtype, path) for dtype in ("float32", "bfloat16") for path in paths}


def test_its_report_imports_without_the_libraries_of_a_job():
    program = f"{WITHOUT_THEM}import ray_eval.cli.main, ray_eval.report.checks"
    assert subprocess.run([sys.executable, "-c", program], cwd=REPOSITORY).returncode == 0


@pytest.mark.long
def test_the_command_for_a_new_gpu_needs_little_beyond_torch_and_transformers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_THEM)
    bare = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    line = [sys.executable, "-m", "benchmarks.gpu"]
    printed = subprocess.check_output(line, env=bare, cwd=REPOSITORY, text=True)
    assert all(part in printed for part in ("All 18 checks", " passed", "Llama-3-8B"))
