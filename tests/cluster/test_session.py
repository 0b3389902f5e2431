import psutil
import pytest
import ray

import ray_eval
from ray_eval.cluster import session
from tests.support.processes import Run, wait_until


def test_a_ray_that_does_not_start_is_named_as_the_cause(monkeypatch):
    def time_out(**_):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr(ray, "init", time_out)
    with (
        pytest.raises(ray_eval.EvaluationError, match=r"Ray did not start .*timed out"),
        session.connected(None),
    ):
        pass


@pytest.mark.long
def test_a_raylet_that_is_slow_to_end_leaves_no_agent(monkeypatch):
    with session.connected(None):
        node = ray._private.worker.global_worker.node
        run = Run(psutil.Process(node.all_processes["raylet"][0].process.pid))
        wait_until(lambda: sum("Agent" in process.name() for process in run.family()) == 2)
        end = node.kill_all_processes
        monkeypatch.setattr(
            node, "kill_all_processes", lambda **how: run.process.suspend() or end(**how)
        )
    wait_until(lambda: not run.living(), seconds=20)  # by themselves they would end after a minute
