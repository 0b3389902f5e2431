import json
import os
import py_compile
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from ray_eval import InputError, Job, Model
from ray_eval.core import fingerprints
from ray_eval.core.files import Location
from ray_eval.models.patterns import in_named_series, members_of
from ray_eval.models.readiness import why_unfinished
from tests.support import tiny
from tests.support.corpora import write_jsonl
from tests.support.finding import expand, find_fleet


@pytest.mark.parametrize(
    ("pattern", "path", "step", "series"),
    [
        ("*/checkpoint-*", "llama-7b/checkpoint-1500", 1500, "llama-7b/checkpoint-*"),
        ("*", "global_step20", 20, "global_step*"),
        ("*/hf", "iter_0001000/hf", 1000, "iter_*/hf"),
        ("*", "step1000-tokens4B", 1000, "step*-tokens*"),
        ("*", "v2-epoch=3-step=70-loss=1.25", 70, "v2-epoch=*-step=*-loss=*"),
        ("*", "step-10k", 10_000, "step-*"),
        ("*/*", "run3/500", 500, "run3/*"),
        ("model_*", "model_12", 12, "model_*"),
        ("model_*/hf", "model_12/hf", 12, "model_*/hf"),
        ("*", "checkpoint-100-7b", 100, "checkpoint-*-7b"),
        ("*", "step100-Q4_0-seed2", 100, "step*-Q4_0-seed2"),
        ("*", "2026-12-01_0930-step5-9f3ab21", 5, "*-step*-*"),
        ("*", "val_loss=0.31-step=5", 5, "val_loss=*-step=*"),
        ("*/*", "2026-12-01/epoch-2-0.45", 2, "2026-12-01/epoch-*-*"),
        ("*/*", "dpo-iter1/1000", 1000, "dpo-iter1/*"),
        ("*/*", "warmup_steps500/epoch-2", 2, "warmup_steps500/epoch-*"),
        ("*/*", "warmup_steps500/checkpoint-final", None, None),
        ("*", "checkpoint_2_3000.pt", 3000, "checkpoint_*_*.pt"),
        ("*", "checkpoint-2025-01-04", 20250104, "checkpoint-*"),
        ("*", "lr=0.003-step=200", 200, "lr=0.003-step=*"),
        ("*", "step-1.5k", 1500, "step-*"),
        ("seed*", "seed2", None, None),
        ("m-Q*_0", "m-Q8_0", None, None),
        ("m-Q4_*", "m-Q4_1", None, None),
        ("m.F*", "m.F16", None, None),
        ("*", "llama-3", None, None),
        ("*", "Qwen2.5-7B", None, None),
    ],
)
def test_steps_and_series_come_from_names(tmp_path, pattern, path, step, series):
    (tmp_path / "step-9" / path).mkdir(parents=True)
    (member,) = members_of(Model(source=tmp_path / "step-9" / pattern, name="m"))
    assert (member.name, member.step, member.series) == (
        f"m/{path}",
        step,
        series and f"m/{series}",
    )


@pytest.mark.parametrize(
    ("name", "step", "series"),
    [
        ("run/checkpoint-1000", 1000, "run/checkpoint-*"),
        ("/ckpt/iter_0001000/hf", 1000, "/ckpt/iter_*/hf"),
        ("run/global_step_20/actor/huggingface", 20, "run/global_step_*/actor/huggingface"),
        ("run/epoch=3-step=70.ckpt", 70, "run/epoch=*-step=*.ckpt"),
        ("run3/500", 500, "run3/*"),
        ("EleutherAI/pythia-70m@step1000", 1000, "EleutherAI/pythia-70m@step*"),
        ("run/model_001000.pt", 1000, "run/model_*.pt"),
        ("snapshot-500", 500, "snapshot-*"),
        ("model-1", None, None),
        ("meta/llama-3", None, None),
        ("org/Writer-7", None, None),
        ("org/base-checkpoint-1.5B", None, None),
        ("seeds/2", None, None),
        ("runs/7/best", None, None),
        ("warmup_steps500/final", None, None),
        ("run/checkpoint-final", None, None),
        ("7", None, None),
    ],
)
def test_a_listed_name_has_a_series_only_where_it_leaves_no_doubt(name, step, series):
    model = in_named_series(Model(source=name))
    assert (model.step, model.series) == (step, series)


def test_every_nth_step_and_the_newest_of_each_series_first(tmp_path, llama):
    for name in (
        "a/step-100",
        "a/step-150",
        "a/step-1000",
        "b/step-200",
        "b/step-300",
        "b/.step-400",
        "b/step-final",
    ):
        shutil.copytree(llama, tmp_path / name)
    (tmp_path / "a/step-500.log").touch()
    models = [{"source": tmp_path / "*/*step-*", "every": 100, "name": "r"}, tmp_path / "c/*"]
    fleet = find_fleet(Job(models=models, corpora="c"))
    names = ["r/a/step-1000", "r/b/step-300", "r/b/step-final", "r/a/step-100", "r/b/step-200"]
    assert [checkpoint.name for checkpoint in fleet.checkpoints] == names
    assert [one[1:] for one in fleet.absent] == [("waiting", "nothing matches it")]
    with pytest.raises(InputError, match="No model matches"):
        find_fleet(Job(models=models[1:], corpora="c"))


def test_a_match_that_does_not_fit_the_job_stops_no_other(tmp_path, llama):
    odd = {1: {}, 2: {"max_position_embeddings": 4}, 3: {"text_config": "x"}}
    for step, keys in odd.items():
        config = shutil.copytree(llama, tmp_path / f"step-{step}") / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    job = {"corpora": write_jsonl(tmp_path / "c.jsonl", ["a"]), "protocols": {"context": 8}}
    (evaluation,), (nested, limited) = expand(Job(models=tmp_path / "step-*", **job))
    assert evaluation.checkpoint.given.step == 1
    assert (nested.outcome, "text_config" in nested.reason) == ("failed", True)
    assert (limited.outcome, "a limit of 4 tokens" in limited.reason) == ("failed", True)
    with pytest.raises(InputError, match="a limit of 4 tokens"):
        expand(Job(models=[tmp_path / "step-1", tmp_path / "step-2"], **job))


def test_revisions_by_name_and_by_pattern(monkeypatch):
    refs = [SimpleNamespace(name=name) for name in ("main", "step1", "step2000", "step4000")]
    listed = SimpleNamespace(branches=refs[:3], tags=refs[3:])
    monkeypatch.setattr(huggingface_hub, "list_repo_refs", lambda _: listed)
    members = members_of(Model(source="a/b-70m", revisions=["step0", "step*"], every=2000))
    assert [(m.name, m.revision, m.step, m.series) for m in members] == [
        (f"a/b-70m@step{n}", f"step{n}", n, "a/b-70m@step*") for n in (0, 2000, 4000)
    ]


def test_a_checkpoint_waits_while_any_file_is_absent_or_short(tmp_path):
    tiny.model("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    model = Model(source=tmp_path, marker="DONE")
    assert why_unfinished(model) == "DONE is absent"
    (tmp_path / "DONE").touch()
    index = tmp_path / "model.safetensors.index.json"
    shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    for file in tmp_path / "config.json", index, tmp_path / shards[0], tmp_path / shards[-1]:
        whole = file.read_bytes()
        for size in (0,) if file.name == "config.json" else (0, 5, 50, len(whole) - 2):
            file.write_bytes(whole[:size])
            assert why_unfinished(model), (file, size)
        file.unlink()
        assert why_unfinished(model)
        file.write_bytes(whole)
        assert why_unfinished(model) is None
    file.write_bytes(b"no more of this will come")
    assert why_unfinished(model) is None

    torch.save(torch.zeros(1000), saved := tmp_path / "step-1.pt")
    assert why_unfinished(Model(source=saved, factory="a:b")) is None
    saved.write_bytes(saved.read_bytes()[:-30])
    assert why_unfinished(Model(source=saved, factory="a:b")) == "step-1.pt is truncated"


def test_another_machine_reads_no_weights_that_the_store_knows(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(fingerprints, "SETTLING_SECONDS", 0)
    shutil.copytree(llama, tmp_path / "step-1")
    job, found = Job(models=tmp_path / "step-*", corpora="c"), []
    for machine in "first", "second":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        with fingerprints.sharing_memory(Location(str(tmp_path / "known.json"))):
            found.append(find_fleet(job).checkpoints[0].fingerprint)
        monkeypatch.setattr("hashlib.file_digest", None)
        monkeypatch.setattr("ray_eval.models.readiness._is_short", None)
    assert found[0] == found[1]


@pytest.mark.parametrize("file", ["shape.py", "shape/__init__.py", "shape/sizes.py"])
def test_an_edit_that_keeps_the_size_and_time_of_a_file_is_run(tmp_path, file):
    (source := tmp_path / file).parent.mkdir(exist_ok=True)
    module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    (tmp_path / "mine.py").write_text(
        f"import torch\nfrom {module} import SIZE\n"
        "def make(): return torch.nn.Embedding(SIZE, SIZE), 'ab'"
    )
    job = Job(models={"factory": "mine:make", "code": tmp_path}, corpora="c")
    for size in 2, 3:
        source.write_text(f"SIZE = {size}")
        os.utime(source, (0, 0))
        if size == 2:  # as training leaves it
            py_compile.compile(source)
        assert find_fleet(job).checkpoints[0].vocabulary == size


def test_a_factory_is_known_by_its_weights_and_by_all_the_code_that_it_imports(tmp_path):
    (tmp_path / "shape.py").write_text("SIZE = 2")
    (tmp_path / "unrelated.py").write_text("")
    (tmp_path / "mine.py").write_text(
        "import torch\nfrom shape import SIZE\n"
        "def make(): return torch.nn.Embedding(SIZE, SIZE), 'ab'"
    )

    def found(factory="mine:make"):
        job = Job(models={"factory": factory, "code": tmp_path}, corpora="c")
        return find_fleet(job).checkpoints[0]

    first = found()
    (tmp_path / "unrelated.py").write_text("x = 1")
    assert found().fingerprint == first.fingerprint
    (tmp_path / "shape.py").write_text("SIZE = 30")
    assert (found().vocabulary, found().fingerprint == first.fingerprint) == (30, False)

    live = torch.nn.Embedding(2, 2)
    assert found(lambda: (live, {"1": "a", "0": "b"})).own.characters == {"a": 1, "b": 0}
    for factory, message in (
        ("absent:make", "Cannot import absent:make"),
        ("mine:other", "has no attribute 'other'"),
        (lambda: live, "Have its factory return"),
        (lambda: (live, "abc"), "2 logits, but its table has the id 2"),
        (lambda: (live, "aa"), "each character once"),
    ):
        with pytest.raises(InputError, match=message):
            found(factory)


def test_checkpoints_that_differ_only_in_a_setting_are_two_models(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def load(file):\n"
        "    model = torch.nn.Embedding(2, 2)\n"
        "    model.mode = open(file).read()\n"
        "    return model, 'ab'"
    )
    for mode in "sharp", "flat":
        (tmp_path / f"{mode}.txt").write_text(mode)
    model = {"source": tmp_path / "*.txt", "factory": "mine:load", "code": tmp_path}
    assert len({c.fingerprint for c in find_fleet(Job(models=model, corpora="c")).checkpoints}) == 2


@pytest.mark.filterwarnings("ignore")  # torch is retiring its quantized layers
def test_a_modules_size_has_its_buffers_and_quantized_weights_and_ties_once():
    def make():
        model = torch.nn.Sequential(torch.nn.Embedding(10, 10), *[torch.nn.Linear(10, 10, False)])
        model.append(torch.ao.nn.quantized.dynamic.Linear(10, 10, bias_=False))
        model[1].weight = model[0].weight
        model.register_buffer("counts", torch.zeros(1000))
        model.register_buffer("turns", torch.ones(1, 3).cfloat().conj()[:, 0], persistent=False)
        return model, "ab"

    size = find_fleet(Job(models=make, corpora="c")).checkpoints[0].own.weight_bytes
    assert size == 4 * 100 + 100 + 4 * 1000 + 4 + 8  # the last two are a scale and a zero point


@pytest.mark.parametrize("written", [None, 0, 100])
def test_a_checkpoint_whose_tokenizer_is_not_yet_written_waits(tmp_path, llama, written):
    file = shutil.copytree(llama, tmp_path / "step-1") / "tokenizer.json"
    file.unlink() if written is None else file.write_bytes(file.read_bytes()[:written])
    (absent,) = find_fleet(Job(models=tmp_path / "step-*", corpora="c")).absent
    assert (absent.outcome, "tokenizer" in absent.reason) == ("waiting", True)
    other = {"source": tmp_path / "step-*", "tokenizer": llama}
    assert not find_fleet(Job(models=other, corpora="c")).absent
