"""After each fault the sums are right, and only what was in flight is scored again."""

import os
import re
import subprocess
import time

import pyarrow.parquet as pq
import pytest
import ray

import ray_eval
from ray_eval.executors import faults
from ray_eval.executors.ray import actors, pools, scheduler
from tests.executors.conftest import TEXTS, check_sums
from tests.executors.ray.cluster.conftest import start
from tests.support import nodes, processes
from tests.support.corpora import write_jsonl
from tests.support.processes import wait_until


def test_a_killed_worker_a_dead_engine_and_a_hang(job, script, cluster, monkeypatch):
    def metric(name, label="watched"):
        with nodes.get(f"http://127.0.0.1:{cluster.metrics_port}/metrics") as page:
            lines = re.findall(rf"^ray_eval_{name}{{(.*)}} (.*)$", page.read().decode(), re.M)
        return sum(float(value) for labels, value in lines if label in labels)

    workers, allow = [], pools.Worker.allow
    monkeypatch.setattr(
        pools.Worker, "allow", lambda *given: workers.append(given[0]) or allow(*given)
    )
    script.cues = {2: "kill", 5: "die", 8: "hold"}
    job["models"] = [{"source": job["models"][0], "name": "watched"}]
    running = start(job | {"workers": 1, "patience": 0})
    script.wait_for_hold()
    wait_until(lambda: metric("tokens_per_second", label="") > 0)  # it is gone soon after a job

    # A deadline short enough to wait for would also end healthy workers on a busy machine.
    hung = workers[-1]
    assert pools.GRACE_SECONDS < hung.deadline - hung.since < pools.LOAD_SECONDS
    wait_until(lambda: setattr(hung, "deadline", 0) or hung not in hung.pool.workers)
    check_sums(job["out"], results := running.result(300))
    assert script.lost_only_what_was_in_flight(3)
    assert len(script.events("load")) == 4

    shards = len(script.events("score")) - script.scored_again()
    expected = {
        "retries_total": 3,
        "shards_done_total": shards,
        "tokens_total": results["tokens"][0],
    }
    wait_until(lambda: {name: metric(name) for name in expected} == expected)


@pytest.mark.long
def test_the_same_bits_from_the_real_engine_after_a_worker_is_killed(job, script, tmp_path):
    script.is_real = True
    undisturbed = ray_eval.run(job | {"out": tmp_path / "undisturbed"})
    script.cues = {len(script.events("score")) + 3: "kill"}
    disturbed = ray_eval.run(job)
    times = "created_at", "listed_at", "worker_seconds"
    assert disturbed.drop(times).to_dicts() == undisturbed.drop(times).to_dicts()


@pytest.mark.long
def test_out_of_memory_halves_the_batch_and_uses_no_try(job, script):
    script.least_halvings = faults.MAX_TRIES
    check_sums(job["out"], ray_eval.run(job | {"workers": 1}))
    assert script.lost_only_what_was_in_flight(faults.MAX_TRIES)


@pytest.mark.long
def test_nodes_that_leave_use_no_try_and_those_that_join_are_put_to_work(
    job, script, add_node, monkeypatch
):
    monkeypatch.setattr(faults, "MAX_TRIES", 2)
    script.cues = {3: "hold", 4: "hold"}  # the same shard twice
    node = add_node(gpus=1)
    running = start(job | {"device": "gpu"})
    for count in 1, 2:
        assert script.wait_for_hold(count)["node"] == node.label
        nodes.end(node)
        node = add_node(gpus=1)
    check_sums(job["out"], running.result(300))
    assert script.lost_only_what_was_in_flight(2)


@pytest.mark.long
def test_a_job_grows_into_a_node_that_joins(job, script, add_node):
    script.cues = {0: "hold", 1: "hold"}
    running = start(job)
    script.wait_for_hold(2)
    node = add_node()
    wait_until(lambda: any(entry["node"] == node.label for entry in script.events("score")))
    script.release()
    check_sums(job["out"], running.result(300))


@pytest.mark.parametrize("poison", [pytest.param("kill", marks=pytest.mark.long), "die"])
def test_a_shard_that_always_fails_names_its_document_and_spares_the_rest(
    job, script, tmp_path, poison
):
    script.poison = poison
    records = [{"id": f"d{n}", "text": text} for n, text in enumerate(["abc", "de", "fg!hi", "jk"])]
    job["corpora"].insert(0, write_jsonl(tmp_path / "poisoned.jsonl", records))
    with pytest.raises(
        ray_eval.EvaluationError, match=r"3 workers failed on .* document 'd2'"
    ) as failure:
        ray_eval.run(job | {"workers": 1})
    assert failure.value.results["corpus"].to_list() == ["corpus.jsonl"]
    check_sums(job["out"], failure.value.results)


def test_damaged_shards_are_scored_again(job, script, monkeypatch):
    monkeypatch.setattr(actors, "SMALL_TARGETS", 0)  # a task adds them up, as in a large job
    script.cues = {6: "hold"}
    running = start(job | {"workers": 1})
    script.wait_for_hold()
    truncated, flipped, deleted = sorted(job["out"].glob("shards/**/*.parquet"))[:3]
    truncated.write_bytes(truncated.read_bytes()[:100])
    content = bytearray(flipped.read_bytes())
    content[pq.read_metadata(flipped).row_group(0).column(9).data_page_offset - 1] ^= 1  # a loss
    flipped.write_bytes(content)
    deleted.unlink()
    script.release()
    check_sums(job["out"], running.result(300))
    assert script.scored_again() == 3


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]).returncode:
        pytest.skip("mounting a small disk takes root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space left"):
        (disk / "ballast").write_bytes(bytes(3 * 2**20))


def test_a_full_disk_stops_the_job_and_it_resumes(job, script, small_disk):
    script.cues, job["out"] = {5: "hold"}, small_disk / "out"
    running = start(job | {"workers": 1, "patience": 1})
    script.wait_for_hold()
    fill(small_disk)
    script.release()
    with pytest.raises(ray_eval.EvaluationError, match=r"No space left.*run the job again"):
        running.result(300)
    (small_disk / "ballast").unlink()
    check_sums(job["out"], ray_eval.run(job | {"workers": 1}))
    assert script.lost_only_what_was_in_flight(1)


@pytest.mark.long
def test_a_reducer_that_is_killed_is_started_again(job, script, monkeypatch):
    monkeypatch.setattr(scheduler, "Reducers", lambda: watched)
    watched, script.cues = actors.Reducers(), {3: "hold"}
    running = start(job | {"workers": 1})
    script.wait_for_hold()
    ray.get(watched._actor.__ray_ready__.remote())
    ray.kill(watched._actor, no_restart=False)
    script.release()
    check_sums(job["out"], running.result(300))
    assert script.scored_again() == 0


def test_a_folder_that_goes_away_for_a_while_loses_nothing(job, script, tmp_path):
    script.cues, script.notes_reads = {5: "hold"}, True
    running = start(job | {"workers": 1})
    script.wait_for_hold()
    wait_until(lambda: len(script.events("read")) == 7)
    job["out"].rename(tmp_path / "away")
    script.release()
    # The engine has its next shard in hand, and does not wait for the last one to be written.
    wait_until(lambda: len(script.events("score")) == 7)
    time.sleep(1)
    assert not job["out"].exists()
    (tmp_path / "away").rename(job["out"])
    check_sums(job["out"], running.result(300))
    assert script.scored_again() == 0


@pytest.mark.long
def test_two_drivers_count_nothing_twice(job, script, cluster, tmp_path):
    """Both are held in mid-job. One then finishes and deletes the shards under the other."""
    flags = ["run", "--model", job["models"][0], "--corpus", job["corpora"][0], "--engine", "torch"]
    flags += ["--address", cluster.address, "--workers", 1, "--out", job["out"], "--json"]
    scripts = [type(script)(tmp_path / name) for name in ("first", "second")]
    module = "tests.support.scripted_command"
    with processes.command(scripts[1].folder, *flags, cwd=tmp_path, module=module) as second:
        with processes.command(scripts[0].folder, *flags, cwd=tmp_path, module=module) as first:
            for each in scripts:
                each.wait_for_hold()
            scripts[0].release()
        scripts[1].release()
    assert (first.status, second.status) == (0, 0), first.stderr + second.stderr
    assert first.stdout == second.stdout
    stored = ray_eval.open(job["out"])
    assert stored.results.collect()["tokens"].to_list() == [len("".join(TEXTS))]
    assert stored.documents.collect()["tokens"].to_list() == [len(text) for text in TEXTS]
    assert not list(job["out"].glob("shards/**/*.parquet"))


@pytest.mark.long
def test_more_gpus_than_there_are(job, script, llama, add_node, capsys):
    with pytest.raises(ray_eval.EvaluationError, match="Waited 2 s for a node with 1 GPU"):
        ray_eval.run(job | {"device": "gpu", "patience": 2})
    assert "Waiting up to 2 s for a node with 1 GPU" in capsys.readouterr().err

    running = start(job | {"device": "gpu"})
    wait_until(lambda: "Waiting up to 600 s" in capsys.readouterr().err)
    add_node(gpus=1)  # as an autoscaler would
    check_sums(job["out"], running.result(300))


@pytest.mark.skipif(os.geteuid() != 0, reason="hiding a folder from one node takes root")
@pytest.mark.parametrize("key", ["out", "corpora"])
@pytest.mark.long
def test_a_path_that_a_node_cannot_see_is_found_before_scoring(
    job, script, add_node, tmp_path, key
):
    (hidden := tmp_path / "hidden").mkdir()
    job[key] = hidden / "out" if key == "out" else write_jsonl(hidden / "c.jsonl", TEXTS)
    add_node(
        through=[
            "unshare",
            "--mount",
            "sh",
            "-c",
            f'mount -t tmpfs tmpfs {hidden} && exec "$@"',
            "-",
        ]
    )
    with pytest.raises(ray_eval.InputError, match=f"does not see {job[key]} .* in a bucket"):
        ray_eval.run(job)
    assert not script.events("load")


def test_a_pool_that_ends_while_a_loss_is_in_doubt_leaves_no_worker(job, script, monkeypatch):
    def score_in_doubt(self, worker, work):
        worker.pool.in_doubt = 1
        scored(self, worker, work)

    def worker_actors():
        every = ray._private.state.actors().values()
        return [actor for actor in every if actor["ActorClassName"] == "_Actor"]

    def close_when_they_are_gone(self):
        wait_until(lambda: all(actor["State"] == "DEAD" for actor in worker_actors()), seconds=30)
        close(self)

    scored, close = scheduler.Scheduler._scored, scheduler.Scheduler.close
    monkeypatch.setattr(scheduler.Scheduler, "_scored", score_in_doubt)
    monkeypatch.setattr(scheduler.Scheduler, "close", close_when_they_are_gone)
    check_sums(job["out"], ray_eval.run(job | {"workers": 1}))
