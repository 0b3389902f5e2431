"""The command as users run it: a process of its own."""

import contextlib
import json
import subprocess
import sys

import huggingface_hub
import polars as pl
import psutil
import pytest
from typer.testing import CliRunner

from ray_eval.cli.flags import job_from_flags
from ray_eval.cli.main import app
from tests.conftest import REPOSITORY
from tests.support import processes
from tests.support.corpora import write_jsonl

MODEL = "distilbert/distilgpt2"
SAMPLE = REPOSITORY / "jobs" / "sample.jsonl"
FLAGS = ["--model", MODEL, "--corpus", SAMPLE, "--domain-field", "domain", "--engine", "torch"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run on a real model and a private Ray, offline, with the addresses that it used."""
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    folder = tmp_path_factory.mktemp("run")
    flags = *FLAGS, "--executor", "ray"
    with processes.command("run", *flags, cwd=folder, env={"HF_HUB_OFFLINE": "1"}) as run:
        addresses = set()

        def has_ended():
            for process in run.family():
                with contextlib.suppress(psutil.Error):
                    for link in process.net_connections():
                        addresses.update(end.ip for end in (link.laddr, link.raddr) if end)
            return not run.is_running()

        processes.wait_until(has_ended, seconds=600)
        run.addresses = addresses
        run.out = folder / "ray-eval-out"
    return run


def test_a_run_prints_its_result_and_no_chatter(finished):
    assert finished.status == 0, finished.stderr
    row = pl.read_parquet(finished.out / "results/**/*.parquet").row(0, named=True)
    assert f"{row['ppl']:.2f}  {row['ppl_low']:.2f} – {row['ppl_high']:.2f}" in finished.stdout
    assert finished.stdout.startswith(
        f"On sample.jsonl, {MODEL} has {row['bpb']:.4f} bits per byte"
    )
    assert max(map(len, finished.stdout.splitlines())) <= 100
    assert "context" not in finished.stderr  # none was asked for
    assert not any(sign in finished.stderr for sign in ("INFO", "WARNING", "pid=", "\x1b", "\r"))


def test_a_small_job_imports_no_ray_and_prints_the_same(finished, tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "PYTHONPROFILEIMPORTTIME": "1"}
    with processes.command("run", *FLAGS, cwd=tmp_path, env=env) as run:
        pass
    lines = run.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert ("torch" in imported, "ray" in imported) == (True, False)
    assert run.stdout == finished.stdout
    said = [line for line in lines if not line.startswith("import time:")]
    assert said[0] == "Executor: local, in this process."
    assert not any(sign in "".join(said) for sign in ("INFO", "WARNING", "it/s", "\x1b", "leak"))


def test_the_line_of_polars_that_it_prints_works(finished, monkeypatch):
    monkeypatch.chdir(finished.out.parent)
    assert eval(finished.stdout.splitlines()[-1])["model"].to_list() == [MODEL]


def test_its_ray_stays_on_loopback_and_leaves_nothing_behind(finished):
    assert finished.addresses
    assert finished.addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert finished.survivors == []


def test_show(finished):
    def show(*arguments):
        return CliRunner().invoke(app, ["show", "--out", str(finished.out), *arguments])

    (row,) = json.loads(show("--json").stdout)
    shown = show().stdout
    assert shown.splitlines()[:6] == finished.stdout.splitlines()[:6]
    assert all(word in shown for word in ("prose", "code", "german"))
    assert row["revision"] in show(row["evaluation_id"][:6]).stdout
    assert (show("distilgpt2").exit_code, show("--out", "absent").exit_code) == (2, 2)
    assert f"Did you mean '{MODEL}'" in show("distilgpt2").stderr


@pytest.mark.long
def test_json_alone_goes_to_standard_output_even_when_an_evaluation_fails(tmp_path, llama):
    broken = tmp_path / "broken"
    broken.mkdir()
    (broken / "config.json").write_bytes((llama / "config.json").read_bytes())
    (broken / "tokenizer.json").write_text("{")
    flags = [
        "--model",
        llama,
        "--model",
        broken,
        "--corpus",
        write_jsonl(tmp_path / "c.jsonl", ["abc"]),
    ]
    with processes.command(
        "run", *flags, "--engine", "torch", "--json", "--verbose", cwd=tmp_path
    ) as run:
        pass
    assert run.status == 1
    assert [(row["model"], row["tokens"]) for row in json.loads(run.stdout)] == [(str(llama), 3)]
    assert "failed: its tokenizer did not load" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["show", "--out", "{out}"], 0),
        (["run", *map(str, FLAGS), "--out", "{out}"], 0),
        (["run", "--model", "{model}", "--corpus", "absent.txt"], 2),
        (["run", "--model", "{model}", "--corpus", str(SAMPLE), "--context", "33"], 2),
        (["plan", "absent.yaml"], 2),
    ],
)
def test_what_scores_nothing_imports_neither_ray_nor_torch(finished, llama, arguments, status):
    arguments = [argument.format(out=finished.out, model=llama) for argument in arguments]
    command = [sys.executable, "-X", "importtime", "-m", "ray_eval", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert ended.returncode == status
    assert "typer" in imported
    assert not imported & {"ray", "torch", "transformers"}
    assert "Traceback" not in ended.stderr


def test_flags_override_a_job_file(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "models: [{source: org/m, dtype: float16}]\nprotocols: [hf, chunked]\nworkers: 2\nout: kept"
    )
    job = job_from_flags(
        tmp_path / "job.yaml",
        corpus=["c"],
        context=[8],
        stride=[2],
        dtype="float32",
        text_field="t",
    )
    assert [(p.name, p.context, p.stride) for p in job.protocols] == [
        ("hf", 8, 2),
        ("chunked", 8, None),
    ]
    assert [(c.source, c.text_field) for c in job.corpora] == [("c", "t")]
    assert (job.models[0].dtype, job.dtype) == (None, "float32")
    assert (job.workers, job.out) == (2, str(tmp_path / "kept"))


def test_the_list_of_commands_does_not_import_the_job():
    command = [sys.executable, "-X", "importtime", "-m", "ray_eval", "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "compare" in ended.stdout
    assert "ray_eval.spec" not in ended.stderr


def test_results_print_under_an_ascii_locale(finished, tmp_path):
    with processes.command(
        "show", "--out", finished.out, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}
    ) as run:
        pass
    assert (run.status, run.stderr) == (0, "")
    assert MODEL in run.stdout


def test_a_path_with_accents_is_read_under_an_ascii_locale(tmp_path, llama):
    (folder := tmp_path / "é [1]").mkdir()
    write_jsonl(folder / "ü.jsonl", [{"body": "a"}])
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = "--model", llama, "--corpus", folder
    with processes.command("run", *flags, cwd=tmp_path, env=ascii_only) as run:
        pass
    assert run.status == 2
    assert "é [1]/ü.jsonl, line 1: there is no field 'text'" in run.stderr
