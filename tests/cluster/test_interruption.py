import json
import os
import signal

import numpy as np
import pytest

from tests.support import processes, reference, tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.engines import scrambled_loss
from tests.support.faults import IN_FLIGHT, Script

TEXTS = [letters(length) for length in range(150, 190)]
# How the signal is sent, the exit status and the workers. A terminal signals the whole group.
CTRL_C = os.killpg, signal.SIGINT, 130, 1
TERM = os.kill, signal.SIGTERM, 143, 2
KILL = os.kill, signal.SIGKILL, -9, 1


@pytest.mark.parametrize(
    "ways", [[KILL], pytest.param([CTRL_C, TERM, KILL], marks=pytest.mark.long)]
)
def test_a_driver_that_is_stopped_resumes_and_leaves_no_process(tmp_path, llama, ways):
    flags = ["run", "--model", llama, "--corpus", write_jsonl(tmp_path / "c.jsonl", TEXTS)]
    flags += ["--engine", "torch", "--device", "cpu", "--threads", 1, "--json"]
    scripts = []

    def launch(workers):
        scripts.append(Script(tmp_path / f"script-{len(scripts)}"))
        arguments = scripts[-1].folder, *flags, "--workers", workers
        return processes.command(*arguments, cwd=tmp_path, module="tests.support.scripted_command")

    for send, number, status, workers in ways:
        with launch(workers) as run:
            scripts[-1].wait_for_hold(workers)
            assert len(run.family()) > 4
            send(run.process.pid, number)
        assert (run.status, run.survivors) == (status, []), run.stderr
        assert "Traceback" not in run.stderr
        assert "SIGTERM received" not in run.stderr

    with launch(2) as run:
        scripts[-1].wait_for_hold()
        scripts[-1].release()
    (row,) = json.loads(run.stdout)
    windows = reference.windows("sliding", TEXTS, tiny.byte_tokenizer("adds-bos"), tiny.LIMIT)
    expected = sum(scrambled_loss(np.array(ids))[-scored:].sum() for ids, scored in windows)
    assert row["nll"] == pytest.approx(expected, rel=1e-12)
    shards = [entry["shard"] for script in scripts for entry in script.events("score")]
    lost_workers = sum(workers for *_, workers in ways)
    assert lost_workers <= len(shards) - len(set(shards)) <= lost_workers * IN_FLIGHT
