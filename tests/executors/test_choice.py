from concurrent.futures import ThreadPoolExecutor

import pytest

import ray_eval
from ray_eval import InputError, Job
from ray_eval.core import machine
from ray_eval.executors import choice, sizing
from ray_eval.executors.choice import Work, reason_for_ray, text_bytes
from ray_eval.spec.job_file import make_job
from ray_eval.steps.engine_choice import likely_choices
from tests.support.finding import expand


@pytest.fixture
def reason(job, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 8)

    def reason(gpus=0, **keys):
        for module in choice, sizing:
            monkeypatch.setattr(module, "count_gpus", lambda: gpus)
        described = Job(**job | {"device": "auto"} | keys)
        to_score = likely_choices(expand(described)[0], sizing.device_here(described))
        return reason_for_ray(described, Work(to_score, text_bytes(to_score[0].corpus)))

    return reason


@pytest.mark.parametrize(
    "keys",
    [{}, {"gpus": 1}, {"threads": 5}, {"threads": 1, "workers": 1}, {"gpus": 2, "device": "cpu"}],
)
def test_one_torch_worker_needs_no_ray(reason, keys):
    assert reason(**keys) is None


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"executor": "ray"}, "as the job asks"),
        ({"address": "auto"}, "on the cluster"),
        ({"workers": 2}, "several workers"),
        ({"threads": 4}, "several workers"),
        ({"gpus": 2}, "several GPUs"),
        ({"engine": "vllm"}, "vllm runs in a process of its own"),
    ],
)
def test_what_ray_is_for(reason, keys, told):
    assert told in reason(**keys)


def test_the_job_may_insist_on_this_process(reason):
    assert reason(executor="local", engine="vllm", gpus=2) is None


def test_a_long_job_goes_to_ray_unless_little_of_it_is_scored(reason, tmp_path):
    (book := tmp_path / "book.txt").write_text("word word\n" * 10**6)
    corpus = {"source": book, "document_per": "line"}
    model = {"models": "openai-community/gpt2"}
    assert "the job is long" in reason(**model, corpora=corpus)
    assert reason(**model, corpora=corpus, gpus=1) is None
    assert reason(**model, corpora=corpus, protocols={"max_windows": 10}) is None
    for little in {"sample": 10}, {"max_documents": 10}:
        assert reason(**model, corpora=corpus | little) is None


def test_much_text_is_read_on_all_cores(reason, monkeypatch):
    monkeypatch.setattr(choice, "MUCH_TEXT", 1000)
    assert "on all cores" in reason()


def test_a_model_that_may_not_fit_gets_a_process_that_can_be_lost(reason, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 700e6)  # gpt2 has 500 MB
    assert reason() is None
    assert "may not fit" in reason(models="openai-community/gpt2")


def test_what_could_spoil_the_callers_process_stays_out_of_it(reason, llama, gpt2):
    assert "own code" in reason(models={"source": llama, "trust_remote_code": True})
    assert "several models for one" in reason(models=[llama, gpt2], gpus=1)
    with ThreadPoolExecutor() as pool:
        assert "other threads" in pool.submit(reason).result()


def test_a_night_on_which_all_must_wait_needs_no_cluster(job, tmp_path):
    (tmp_path / "step-1").mkdir()
    assert ray_eval.run(job | {"models": tmp_path / "step-*", "address": "a://b"}).is_empty()


@pytest.mark.parametrize("keys", [{"workers": 2}, {"address": "auto"}])
def test_the_local_executor_is_one_worker(job, keys):
    with pytest.raises(InputError, match="one worker in this process"):
        make_job(job | keys | {"executor": "local"})


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "300000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_containers_quota_bounds_the_cores(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert machine.cores() == cores
