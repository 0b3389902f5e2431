"""The command is stopped in mid-job, and run again with the same executor or the other."""

import json
import os
import signal

import numpy as np
import pytest

from tests.support import processes, reference, tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.engines import scrambled_loss
from tests.support.faults import IN_FLIGHT, Script

TEXTS = [letters(length) for length in range(150, 200)]
# How the signal is sent, and the exit status. A terminal signals the whole group.
CTRL_C = os.killpg, signal.SIGINT, 130
TERM = os.kill, signal.SIGTERM, 143
KILL = os.kill, signal.SIGKILL, -9
LOCAL = "local", 1


@pytest.mark.parametrize(
    ("stops", "last"),
    [
        ([(LOCAL, CTRL_C), (LOCAL, TERM), (LOCAL, KILL)], LOCAL),
        ([(LOCAL, KILL), (("ray", 1), KILL)], LOCAL),
        pytest.param(
            [(("ray", 1), CTRL_C), (("ray", 2), TERM), (LOCAL, KILL)],
            ("ray", 2),
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_stopped_job_resumes_and_leaves_no_process(tmp_path, llama, stops, last):
    flags = ["run", "--model", llama, "--corpus", write_jsonl(tmp_path / "c.jsonl", TEXTS)]
    flags += ["--engine", "torch", "--device", "cpu", "--threads", 1, "--json"]
    scripts = []

    def launch(executor, workers):
        scripts.append(Script(tmp_path / f"script-{len(scripts)}"))
        arguments = scripts[-1].folder, *flags, "--executor", executor, "--workers", workers
        return processes.command(*arguments, cwd=tmp_path, module="tests.support.scripted_command")

    for (executor, workers), (send, number, status) in stops:
        with launch(executor, workers) as run:
            scripts[-1].wait_for_hold(workers)
            assert (len(run.family()) == 1) == (executor == "local")
            send(run.process.pid, number)
        assert (run.status, run.survivors) == (status, []), run.stderr
        assert "Traceback" not in run.stderr
        assert "SIGTERM received" not in run.stderr

    with launch(*last) as run:
        scripts[-1].wait_for_hold()
        scripts[-1].release()
    assert "Resuming after" in run.stderr
    (row,) = json.loads(run.stdout)
    windows = reference.windows("sliding", TEXTS, tiny.byte_tokenizer("adds-bos"), tiny.LIMIT)
    expected = sum(scrambled_loss(np.array(ids))[-scored:].sum() for ids, scored in windows)
    assert row["nll"] == pytest.approx(expected, rel=1e-12)
    shards = [entry["shard"] for script in scripts for entry in script.events("score")]
    least = sum(workers for (_, workers), _ in stops)
    most = sum(workers * (1 if name == "local" else IN_FLIGHT) for (name, workers), _ in stops)
    assert least <= len(shards) - len(set(shards)) <= most
