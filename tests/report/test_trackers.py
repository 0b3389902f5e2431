"""Each tracker's real library writes local files, and reads them back."""

import json
import os
import shutil
import sys
from collections import defaultdict
from dataclasses import replace

import polars as pl
import pytest

import ray_eval
from ray_eval.store.opening import open_store
from tests.support import tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.training import CORPUS, CURVE, PROTOCOL, TEXTS, with_dropout

MEASURES = "ppl", "ppl_low", "ppl_high", "bpb", "bpb_low", "bpb_high"


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name in [n for n in os.environ if n.startswith(("WANDB_", "MLFLOW_", "TENSORBOARD_"))]:
        monkeypatch.delenv(name)
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"}
    settings |= {f"WANDB_{kind}DIR": tmp_path for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    settings |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


# Each gives, by run and curve, the steps with their values.


def in_tensorboard(folder):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    events = EventMultiplexer().AddRunsFromDirectory(str(folder / "out/tensorboard")).Reload()
    return {
        run: {tag: [(e.step, e.value) for e in events.Scalars(run, tag)] for tag in tags["scalars"]}
        for run, tags in events.Runs().items()
    }


def in_mlflow(folder):
    import mlflow

    client = mlflow.MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("ray-eval").experiment_id])
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {
        run.info.run_name: {
            name: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, name)]
            for name in run.data.metrics
        }
        for run in runs
    }


def wandb_runs(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        records = list(map(Record.FromString, leveldb_records(file.read_bytes())))
        yield next(record.run for record in records if record.HasField("run")), records


def in_wandb(folder):
    runs, ids = defaultdict(lambda: defaultdict(list)), {}
    for run, records in wandb_runs(folder):
        assert ids.setdefault(run.display_name, run.run_id) == run.run_id
        for record in (record for record in records if record.HasField("history")):
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            for name in (name for name in row if "/" in name):
                runs[run.display_name][name].append((row["global_step"], row[name]))
    return runs


def leveldb_records(content, block=2**15):
    at, record = 7, b""
    while at < len(content):
        if (left := -at % block) and left < 7:
            at += left
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield record
            record = b""


READERS = {"tensorboard": in_tensorboard, "wandb": in_wandb, "mlflow": in_mlflow}


def job_in(folder, steps, **keys):
    for step in steps:
        tiny.save(folder / f"run/step-{step}", "llama", seed=step)
    records = [{"text": letters(20 + n), "kind": ["C++", "prose"][n % 2]} for n in range(16)]
    corpus = {"source": write_jsonl(folder / "val.jsonl", records), "domain_field": "kind"}
    job = {"models": {"source": f"{folder}/run/step-*", "series": "run"}, "protocols": PROTOCOL}
    return (
        job | {"corpora": corpus | {"name": "val"}, "engine": "torch", "out": folder / "out"} | keys
    )


def test_each_result_is_logged_once_at_its_step_in_one_run(tmp_path):
    ray_eval.run(job_in(tmp_path, [20]))
    for steps in [3], [], [100], []:
        results = ray_eval.run(job_in(tmp_path, steps, track=list(READERS))).sort("step")
    domains = ray_eval.open(tmp_path / "out").domains.filter(domain="prose").collect()
    prose = results.select("evaluation_id", "step").join(domains, "evaluation_id").sort("step")
    for read in READERS.values():
        ((name, curves),) = read(tmp_path).items()
        assert (name, len(curves)) == ("run", 3 * len(MEASURES) + 2)
        for prefix, rows in (CURVE, results), (f"{CURVE}/prose", prose):
            for measure in MEASURES:
                steps, values = zip(*sorted(curves[f"{prefix}/{measure}"]), strict=True)
                assert steps == (3, 20, 100)
                assert values == pytest.approx(rows[measure].to_list())


def test_a_suite_reaches_every_tracker(tmp_path):
    job = job_in(tmp_path, [3, 20], track=list(READERS), suites={"both": ["val", "more.jsonl"]})
    job["corpora"] = [job["corpora"], write_jsonl(tmp_path / "more.jsonl", [letters(30)] * 2)]
    means = ray_eval.run(job).group_by("step").agg(pl.mean("bpb")).sort("step")
    for read in READERS.values():
        curve = read(tmp_path)["run"][CURVE.replace("val", "both", 1) + "/score"]
        steps, values = zip(*sorted(curve), strict=True)
        assert steps == (3, 20)
        assert values == pytest.approx(means["bpb"].to_list())


def test_a_curve_ends_at_the_weights_that_a_name_has_gone_back_to(tmp_path):
    job = job_in(tmp_path, [], track="tensorboard", models={"source": "prod", "name": "prod"})
    for seed in 1, 2, 1, 1:
        tiny.save(tmp_path / "prod", "llama", seed=seed)
        ppl = ray_eval.run(job)["ppl"][0]
        assert in_tensorboard(tmp_path)["prod"][f"{CURVE}/ppl"] == [(0, pytest.approx(ppl))]


def test_tensorboard_shows_a_runs_series_after_it_resumes_or_takes_its_steps_back(tmp_path):
    def evaluator():
        keys = {"out": tmp_path / "out", "series": "run", "track": "tensorboard"}
        return ray_eval.Evaluator(CORPUS, tiny.byte_tokenizer("eos"), PROTOCOL, **keys)

    def score(evaluator, steps, seed):
        for step in steps:
            evaluator(with_dropout(seed + step), step)
        stored = ray_eval.open(tmp_path / "out").results.filter(series="run").sort("step").collect()
        expected = [(step, pytest.approx(ppl)) for step, ppl in stored.select("step", "ppl").rows()]
        assert in_tensorboard(tmp_path)["run"][f"{CURVE}/ppl"] == expected
        return stored["step"].to_list()

    score(evaluator(), [0, 2, 4, 6], seed=0)
    resumed = evaluator()
    resumed.start_from(2)
    assert score(resumed, [2, 5, 7], seed=0) == [0, 2, 5, 7]
    assert score(evaluator(), [3], seed=10) == [0, 2, 3]
    assert score(resumed, [8], seed=0) == [0, 2, 3, 5, 7, 8]
    assert len(list(tmp_path.rglob("events.*"))) == 1


@pytest.mark.parametrize("context", [{"WANDB_SWEEP_ID": "sweep"}, {"WANDB_LAUNCH": "true"}])
def test_in_a_sweep_the_curves_get_a_run_that_is_no_trial(tmp_path, monkeypatch, context):
    import wandb

    for name, value in (context | {"WANDB_RUN_ID": "trial"}).items():
        monkeypatch.setenv(name, value)
    keys = {"out": tmp_path / "out", "track": "wandb"}
    evaluator = ray_eval.Evaluator(CORPUS, tiny.byte_tokenizer("eos"), PROTOCOL, **keys)
    evaluator(with_dropout(), 0)  # before the trial's own run, as a callback may be
    with wandb.init(name="own", settings={"console": "off"}) as own:
        evaluator(with_dropout(1), 1)
        assert (own.id, own.step) == ("trial", 0)
    wandb.teardown()
    assert [step for step, _ in in_wandb(tmp_path)["training"][f"{CURVE}/bpb"]] == [0, 1]
    sweeps = {run.display_name: run.sweep_id for run, _ in wandb_runs(tmp_path)}
    assert sweeps == {"training": "", "own": context.get("WANDB_SWEEP_ID", "")}


def test_an_evaluator_leaves_the_callers_own_runs_alone(tmp_path, monkeypatch):
    import mlflow
    import wandb

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # which is quicker to set up
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    keys = {"out": tmp_path / "out", "track": list(READERS)}
    with wandb.init(name="own", settings={"console": "off"}) as own, mlflow.start_run() as active:
        for steps in (0, 1), (1, 2):  # as after a restart
            evaluator = ray_eval.Evaluator(CORPUS, tiny.byte_tokenizer("eos"), PROTOCOL, **keys)
            for step in steps:
                assert evaluator(with_dropout(step), step)["tokens"][0] == len("".join(TEXTS))
        assert (wandb.run, own.step, mlflow.active_run()) == (own, 0, active)
    wandb.teardown()
    evaluator(with_dropout(3), 3)
    wandb.teardown()
    for read in READERS.values():
        assert [step for step, _ in read(tmp_path)["training"][f"{CURVE}/bpb"]] == [0, 1, 2, 3]


def test_a_tracker_that_fails_costs_no_result_and_gets_it_later(tmp_path, monkeypatch, capsys):
    job = job_in(tmp_path, [1], track=["mlflow", "wandb", "tensorboard"])
    with monkeypatch.context() as broken:
        broken.setenv("MLFLOW_TRACKING_URI", "nowhere://me:hunter2@host/x")
        broken.setitem(sys.modules, "wandb", None)
        broken.delitem(sys.modules, "ray_eval.report.trackers.wandb", raising=False)
        broken.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "val.jsonl"))
        assert len(ray_eval.run(job)) == 1
    told = capsys.readouterr().err
    assert told.count("was not given every result") == 3
    assert "install 'ray-eval[wandb]'" in told
    assert "nowhere://host" in told
    assert "hunter2" not in told

    ray_eval.run(job | {"track": "tensorboard"})
    assert len(in_tensorboard(tmp_path)["run"][f"{CURVE}/ppl"]) == 1


def test_a_curve_never_mixes_two_texts_or_dtypes(tmp_path):
    job = job_in(tmp_path, [1], track="tensorboard")
    text = (tmp_path / "val.jsonl").read_text()
    ray_eval.run(job)

    def score(step, corpus=None, **keys):
        shutil.copytree(tmp_path / "run/step-1", tmp_path / f"run/step-{step}")
        model = {"source": tmp_path / f"run/step-{step}", "series": "run"}
        ray_eval.run(job | {"models": model, "corpora": job["corpora"] | (corpus or {})} | keys)

    score(2, {"sample": 2})
    score(3, dtype="bfloat16")
    (tmp_path / "val.jsonl").write_text(text + '{"text": "QZX", "kind": "prose"}\n')
    score(4)
    score(5)
    (tmp_path / "val.jsonl").write_text(text)
    score(6)
    curves = in_tensorboard(tmp_path)["run"]
    steps = {
        name: [step for step, _ in points]
        for name, points in curves.items()
        if name.endswith("-8/bpb")
    }
    assert steps[f"{CURVE}/bpb"] == [1, 6]
    assert sorted(steps.values()) == [[1, 6], [2], [3], [4, 5]]


def test_a_curve_that_format_2_began_keeps_its_text(tmp_path):
    job = job_in(tmp_path, [1], track="tensorboard")
    ray_eval.run(job)
    store = open_store(str(job["out"]), writes=True)
    (key,) = store.finished()
    store.relabel(replace(store.result(key), format=2))
    for owner in job["out"].glob("tracked/*/curve-*"):
        owner.unlink()
    job = job_in(tmp_path, [2], track="tensorboard")
    ray_eval.run(job | {"corpora": job["corpora"] | {"max_documents": 4}})
    ray_eval.run(job)
    assert [step for step, _ in in_tensorboard(tmp_path)["run"][f"{CURVE}/bpb"]] == [1, 2]


def test_unlike_results_never_share_a_curve(tmp_path):
    job = job_in(tmp_path, [1], track="tensorboard", protocols={"context": [8, 16]})
    shutil.copytree(tmp_path / "run/step-1", tmp_path / "run/step-final")
    ray_eval.run(job)
    runs = in_tensorboard(tmp_path)
    assert len(runs) == 2
    assert {len(points) for curves in runs.values() for points in curves.values()} == {1}
    assert {name.split("/")[1] for name in runs["run"]} == {"sliding-8-4", "sliding-16-8"}

    job = job_in(tmp_path, [2], track="tensorboard")
    rows = ray_eval.run(job | {"corpora": job["corpora"] | {"precision": 0.1}}).filter(step=2)
    drawn = in_tensorboard(tmp_path)["run"][f"{CURVE}-sampled/share_scored"]
    assert drawn == [(2, pytest.approx(rows["share_scored"][0]))]
