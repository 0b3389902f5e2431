import os
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray
from ray._private import services

import ray_eval
from ray_eval.executors.ray import private, session
from tests.conftest import REPOSITORY
from tests.support.processes import Run, command, wait_until


def own_processes():
    return set(psutil.Process().children(recursive=True))


def test_a_ray_that_does_not_start_is_named_as_the_cause(monkeypatch):
    def time_out(**_):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr(ray, "init", time_out)
    with (
        pytest.raises(ray_eval.EvaluationError, match=r"Ray did not start .*timed out"),
        session.connected(None),
    ):
        pass


def note_process(file, fails):
    file.write_text(str(os.getpid()))
    assert not fails


@ray.remote(num_cpus=0)
class Process:
    def facts(self):
        return os.getpid(), os.environ["HOME"]


@pytest.mark.skipif(not private.allows_early_worker(), reason="this Ray gets no early worker")
@pytest.mark.parametrize("fails", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_first_worker_prepares_while_ray_starts(monkeypatch, tmp_path, fails):
    init, file = ray.init, tmp_path / "pid"

    def init_once_prepared(**arguments):
        wait_until(file.exists)
        return init(**arguments)

    monkeypatch.setattr(ray, "init", init_once_prepared)
    with session.connected(None, prepare=partial(note_process, file, fails)) as prepared:
        actors, pids = [], []
        for _ in range(2):
            actors.append(Process.options(runtime_env=prepared).remote())
            pid, home = ray.get(actors[-1].facts.remote())
            pids.append(pid)
            assert home == os.environ["HOME"]
        early = int(file.read_text())
        assert [pid == early for pid in pids] == [not fails, False]
        ray.kill(actors[0])
        wait_until(lambda: not psutil.pid_exists(early))


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_a_start_that_breaks_off_leaves_nothing_and_is_tried_again(monkeypatch, fault):
    before, first_try, connect = own_processes(), set(), ray._private.worker.connect

    def break_off(*_, **__):
        first_try.update(own_processes() - before)
        monkeypatch.setattr(ray._private.worker, "connect", connect)
        raise fault

    monkeypatch.setattr(ray._private.worker, "connect", break_off)
    try:
        with session.connected(None, patience=600):
            answer = ray.get(ray.remote(lambda: 7).remote())
    except KeyboardInterrupt:
        answer = None
    assert answer == (7 if fault is RuntimeError else None)
    assert len(first_try) > 2
    assert not [p for p in first_try if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.long
def test_a_raylet_that_takes_longer_than_ray_allows_is_waited_for(monkeypatch):
    start_raylet, starts = services.start_raylet, []

    def start_frozen(*arguments, **keywords):
        starts.append(started := start_raylet(*arguments, **keywords))
        (raylet := psutil.Process(started.process.pid)).suspend()
        threading.Timer(35, raylet.resume).start()
        return started

    monkeypatch.setattr(services, "start_raylet", start_frozen)
    with session.connected(None, patience=600):
        assert ray.get(ray.remote(lambda: 7).remote()) == 7
    assert len(starts) == 1


@pytest.mark.long
def test_a_raylet_that_is_slow_to_end_leaves_no_agent(monkeypatch):
    with session.connected(None):
        node = ray._private.worker.global_worker.node
        run = Run(psutil.Process(node.all_processes["raylet"][0].process.pid))
        wait_until(lambda: sum("Agent" in process.name() for process in run.family()) == 2)
        end = node.kill_all_processes

        def freeze_and_end(**how):
            monkeypatch.undo()
            run.process.suspend()
            end(**how)

        monkeypatch.setattr(node, "kill_all_processes", freeze_and_end)
    wait_until(lambda: not run.living(), seconds=20)  # by themselves they would end after a minute


def test_a_killed_driver_takes_all_of_its_ray_along_and_nothing_else(tmp_path):
    module = "tests.executors.ray.stuck_driver"
    with command(tmp_path / "pids", cwd=REPOSITORY, module=module) as run:
        wait_until((tmp_path / "pids").exists)
        folder, *pids = (tmp_path / "pids").read_text().split()
        worker, orphan, bystander = (psutil.Process(int(pid)) for pid in pids)
        family = run.family()
        family.add(orphan)
        family.remove(bystander)
        try:
            worker.suspend()  # so that it cannot notice that its raylet is gone
            run.process.kill()
            wait_until(lambda: not run.living(), seconds=60)
            assert not Path(folder).exists()
            assert bystander.status() == psutil.STATUS_SLEEPING
        finally:
            bystander.kill()
