"""`clean` and `forget` beside jobs that run, and after jobs that were killed."""

import os
import subprocess
import sys
import threading
import time

import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.core import machine
from ray_eval.models import watching
from ray_eval.pipeline import following
from ray_eval.spec.job_file import make_job
from ray_eval.store import layout, leases
from ray_eval.store.opening import open_store
from tests.support import runs, s3
from tests.support.engines import Formula
from tests.support.processes import wait_until
from tests.support.sampled import Bench, loss, records, true_ppl

HOLDER = """
import sys
from ray_eval.core.files import Location
from ray_eval.store.files import StoreFiles
from ray_eval.store.leases import using
with using(StoreFiles(Location(sys.argv[1]))):
    print(flush=True)
    sys.stdin.read()
"""


def command(out, *words):
    return CliRunner().invoke(app, [*words, "--out", str(out)])


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, records(40))


def test_both_refuse_while_a_job_scores_and_work_once_it_has_ended(bench):
    def deleting_meanwhile(ids):
        if not ended:
            ended.extend(command(bench.out, *words) for words in (["clean"], ["forget", "old"]))
            ended.append(command(bench.out, "clean", "--dry-run"))
        return loss(ids[1:], 2)

    ended = []
    bench.run("old")
    row = bench.run("new", 2, engine=Formula(deleting_meanwhile))
    assert [one.exit_code for one in ended] == [2, 2, 0]
    assert f"process {os.getpid()}" in ended[0].stderr
    assert row["ppl"] == pytest.approx(true_ppl(bench.records, 2))
    assert len(bench.table("results")) == 2
    assert command(bench.out, "forget", "old").exit_code == 0


def test_a_job_waits_for_a_deletion_that_has_begun(tmp_path, monkeypatch):
    def job():
        with leases.using(store):
            events.append("used")

    monkeypatch.setattr(leases, "_POLL_SECONDS", 0.01)
    store, events = open_store(str(tmp_path), 60, writes=True), []
    with leases.deleting(store):
        (thread := threading.Thread(target=job)).start()
        wait_until(lambda: len(store.entries(layout.lease())) == 2)
        time.sleep(0.1)
        events.append("deleted")
    thread.join()
    assert events == ["deleted", "used"]


def test_a_job_that_was_killed_here_holds_nothing_up(tmp_path):
    open_store(str(tmp_path), writes=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as job:
        job.stdout.readline()
        assert command(tmp_path, "clean").exit_code == 2
        job.kill()
    assert command(tmp_path, "clean").exit_code == 0
    assert not list(tmp_path.glob("leases/*"))


def check_a_job_on_another_machine(out, monkeypatch, lapse):
    """It counts for as long as it renews its lease, and no longer."""
    store = open_store(out, writes=True)
    monkeypatch.setattr(machine.Process, "is_here", False)
    monkeypatch.setattr(leases, "LAPSE_SECONDS", lapse)
    monkeypatch.setattr(leases, "RENEW_SECONDS", lapse / 20)
    with leases.using(store):
        time.sleep(1.5 * lapse)
        assert command(out, "clean").exit_code == 2
        (file,) = (layout.lease(name) for name in store.entries(layout.lease()) if name[0] != ".")
        content = store.read(file)
    store.write(file, content)  # as if it had been killed
    time.sleep(1.5 * lapse)
    assert command(out, "clean").exit_code == 0


def test_a_job_on_another_machine(tmp_path, monkeypatch):
    check_a_job_on_another_machine(str(tmp_path), monkeypatch, lapse=1)


@pytest.mark.long
def test_a_job_on_another_machine_in_a_bucket(tmp_path, monkeypatch):
    server = s3.Server(tmp_path)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    try:
        server.start()
        check_a_job_on_another_machine("s3://bucket/out", monkeypatch, lapse=4)
    finally:
        server.stop()


def test_following_goes_on_after_a_cleaning(tmp_path, monkeypatch):
    class Enough(Exception):
        pass

    def clean_and_land(*_):
        assert command(bench.out, "clean").exit_code == 0
        assert not (bench.out / "cache/tokenized").exists()
        bench.job("step-2", scale=2)

    def tell(ended):
        told.extend(result.step for result in ended.results)
        assert not ended.failures
        if len(told) == 2:
            raise Enough

    bench, told = Bench(tmp_path, records(1500)), []
    job = bench.job("step-1", precision=0.05) | {"models": f"{tmp_path}/step-*"}
    monkeypatch.setattr("ray_eval.models.fleet.why_unfinished", lambda _: None)
    waits = iter([clean_and_land])
    monkeypatch.setattr(watching.Watcher, "wait", lambda *_: next(waits)())
    with runs.using(Formula(lambda ids: loss(ids[1:])), 2000), pytest.raises(Enough):
        following.follow(make_job(job), False, tell)
    assert told == [1, 2]


@pytest.mark.parametrize("words", [["clean"], ["forget", "m"]])
def test_a_corpus_given_in_python_can_be_deleted(bench, words):
    def copies():
        files = (file for file in bench.out.rglob("*") if file.is_file())
        return [file for file in files if b"confidential" in file.read_bytes()]

    texts = ["confidential " + record["text"] for record in bench.records]
    with runs.using(Formula(lambda ids: loss(ids[1:]).clip(1)), 2000):
        for size in 20, 40:
            ray_eval.run(bench.job() | {"corpora": [texts[:size]]})
    assert len(copies()) == 2
    assert command(bench.out, *words).exit_code == 0
    assert copies() == []


def test_forgetting_takes_the_page_and_spares_text_that_another_result_has(bench):
    with runs.using(Formula(lambda ids: loss(ids[1:])), 2000):
        for name, scale in ("a", 1), ("b", 2):
            ray_eval.run(bench.job(name, scale) | {"corpora": [["abc", "de"]]})
    (bench.out / "report.html").write_text("abc")
    assert command(bench.out, "forget", "a").exit_code == 0
    assert len(list(bench.out.glob("cache/texts/*"))) == 1
    assert not (bench.out / "report.html").exists()
