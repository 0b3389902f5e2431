"""Against a real head, whose Python has the dependencies and not this package."""

import json
import os
import site
import subprocess
import venv
from pathlib import Path

import pytest

import ray_eval
from ray_eval.core.patching import environment
from tests.support import nodes, processes, reference, tiny
from tests.support.corpora import write_jsonl
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    venv.create(folder / "python", symlinks=True)
    # A folder that is named in a .pth file has its own .pth files ignored, this package's too.
    (packages,) = folder.glob("python/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    with environment({"PYTHONPATH": None}):
        attempt = subprocess.run(
            [folder / "python/bin/python", "-c", "import ray_eval"], cwd=folder
        )
        assert attempt.returncode
        with nodes.cluster(
            folder, cpus=2, dashboard=True, bin_folder=folder / "python/bin"
        ) as started:
            yield f"http://127.0.0.1:{started.dashboard_port}"


@pytest.fixture
def submit(head, tmp_path, llama):
    write_jsonl(tmp_path / "c.jsonl", ["some text", "more"])
    (tmp_path / "job.yaml").write_text(
        f"models: [{llama}]\ncorpora: [c.jsonl]\nengine: torch\nout: out"
    )

    def submit(*arguments, **env):
        with processes.command(
            "submit", "--address", head, *arguments, cwd=tmp_path, env=env
        ) as run:
            return run

    return submit


@pytest.mark.long
def test_it_follows_the_log_and_can_attach_again(submit, head, tmp_path, llama):
    elsewhere = f"http://127.0.0.1:{nodes.free_port()}"
    run = submit("job.yaml", RAY_ADDRESS=elsewhere, RAY_API_SERVER_ADDRESS=elsewhere)
    assert (run.status, run.stderr) == (0, ""), run.stdout
    row = ray_eval.open(tmp_path / "out").results.collect().row(0, named=True)
    expected = reference.evaluate(llama, "sliding", ["some text", "more"], tiny.LIMIT)
    assert row["nll"] == pytest.approx(sum(expected))
    assert row["corpus"] == "c.jsonl"
    assert Path(row["corpus_source"]).parts[-3:] == ("source-0", tmp_path.name, "c.jsonl")
    assert f"{row['ppl']:.2f}" in run.stdout

    submission, log = run.stdout.split("\n", 1)
    assert submit("--attach", submission).stdout == log
    token = os.environ["RAY_AUTH_TOKEN"]
    with nodes.get(f"{head}/api/jobs/{submission}") as page:
        shown = json.load(page)
    assert shown["status"] == "SUCCEEDED"
    assert token not in str(shown) + log


def test_it_returns_the_jobs_exit_status(submit, tmp_path):
    (tmp_path / "c.jsonl").unlink()
    run = submit("job.yaml")
    assert run.status == 2
    assert "no such corpus file" in run.stdout


@pytest.mark.long
def test_detach_status_and_stop(submit, tmp_path):
    with (tmp_path / "job.yaml").open("a") as file:
        file.write("\ndevice: gpu")  # so that it waits
    submission = submit("job.yaml", "--detach").stdout.strip()
    wait_until(lambda: submit("--status", submission).stdout == "running\n")
    assert submit("--stop", submission).stdout == "stopping\n"
    run = submit("--attach", submission)
    assert run.status == 1
    assert "stopped" in run.stderr


def test_refusals(submit, tmp_path):
    wrong_token, unknown = submit("job.yaml", RAY_AUTH_TOKEN="wrong"), submit("--status", "absent")
    (tmp_path / "job.yaml").write_text("models: [m]\ncorpora: [c.jsonl]")
    no_store = submit("job.yaml")
    for run, message in (
        (wrong_token, "Set RAY_AUTH_TOKEN"),
        (unknown, "has no job"),
        (no_store, "outlasts"),
    ):
        assert run.status == 2
        assert message in run.stderr
        assert "Traceback" not in run.stderr
