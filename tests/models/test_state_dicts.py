"""Checkpoints as trainers leave them, against the model that was saved."""

import argparse
import contextlib
import json
import os
import pickle
import shutil

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict

import ray_eval
from ray_eval import EvaluationError, InputError
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import digest
from ray_eval.models.sources import FolderSource
from tests.support import tiny
from tests.support.finding import find_checkpoint
from tests.support.training import CORPUS, PROTOCOL, expected_nll

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TOKENIZER = tiny.byte_tokenizer("eos")


def base_in(folder, architecture="llama", **settings):
    """Without weights, so that none can come from here."""
    tiny.model(architecture, **settings).config.save_pretrained(folder / "base")
    TOKENIZER.save_pretrained(folder / "base")
    return folder / "base"


def run(folder, models):
    job = {"corpora": CORPUS, "protocols": PROTOCOL, "engine": "torch", "out": folder / "out"}
    return ray_eval.run(job | {"models": models})


def saved(state, path):
    torch.save(state, path)
    return path


def prefixed(model, prefix):
    return {prefix + name: weight for name, weight in model.state_dict().items()}


def distributed(model, folder):
    state, optimizer = get_state_dict(model, torch.optim.AdamW(model.parameters(), lr=0))
    dcp.save({"app": {"model": state, "optim": optimizer}, "step": 3}, checkpoint_id=folder)
    return folder


class Settings(dict):
    """As Lightning keeps its hyperparameters."""


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_every_form_gives_the_loss_of_the_model_that_was_saved(tmp_path):
    model, parts = tiny.model("llama", seed=1), tiny.model("llama", seed=1)
    parts.model.layers[0] = torch.compile(
        checkpoint_wrapper(parts.model.layers[0]), backend="eager"
    )
    wrapped = {f"module.{name}": weight for name, weight in parts.named_parameters()}
    settings = Settings(args=argparse.Namespace(lr=1), path=tmp_path, trap=Trap(tmp_path / "ran"))
    safetensors.torch.save_file(prefixed(model, "_orig_mod."), tmp_path / "model.safetensors")
    model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    (tmp_path / "shards/config.json").unlink()
    flat = model.state_dict() | {"optimizer.state.lm_head.weight.exp_avg": torch.ones(1)}
    dcp.save(flat | {"train_state": {"step": torch.tensor(1)}}, checkpoint_id=tmp_path / "flat")
    torch.save(model.state_dict(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    sources = [
        saved(model.state_dict(), tmp_path / "bare.pt"),
        saved({"model": prefixed(model, "_orig_mod."), "iter_num": 3}, tmp_path / "ckpt.pt"),
        saved({"state_dict": prefixed(model, "model."), "hyper": settings}, tmp_path / "a.ckpt"),
        saved(wrapped, tmp_path / "wrapped.bin"),
        distributed(model, tmp_path / "dcp"),
        *(tmp_path / name for name in ("flat", "model.safetensors", "shards")),
    ]
    with contextlib.suppress(pickle.UnpicklingError):  # later torches refuse it as unsafe
        torch.load(tmp_path / "old.pth", weights_only=True)
        sources.append(tmp_path / "old.pth")
    base = base_in(tmp_path)
    results = run(tmp_path, [{"source": source, "base": base} for source in sources])
    expected = [expected_nll(model, TOKENIZER)] * len(sources)
    assert results["nll"].to_list() == pytest.approx(expected, rel=1e-6)
    assert not (tmp_path / "ran").exists()
    assert all(0 < size < 500_000 for size in results["weight_bytes"])
    assert set(results["parameters"]) == {model.num_parameters()}


@pytest.mark.parametrize(
    ("architecture", "settings"), [("gpt2", {}), ("mixtral", {"num_local_experts": 2})]
)
def test_tied_weights_fused_experts_and_a_config_in_the_folder(tmp_path, architecture, settings):
    model = tiny.model(architecture, seed=1, **settings)
    dcp.save(
        dict(model.named_parameters()), checkpoint_id=base_in(tmp_path, architecture, **settings)
    )
    nll = run(tmp_path, tmp_path / "base")["nll"][0]
    assert nll == pytest.approx(expected_nll(model, TOKENIZER), rel=1e-6)


def test_overrides_shape_the_base_and_a_key_chooses_among_models(tmp_path):
    settings = {"vocab_size": 320, "tie_word_embeddings": False}
    models = {
        key: tiny.model("gpt2", seed, **settings) for seed, key in enumerate(["model", "ema"])
    }
    source = saved({key: one.state_dict() for key, one in models.items()}, tmp_path / "ckpt.pt")
    given = {"source": source, "base": base_in(tmp_path, "gpt2"), "state_key": "ema"}
    for overrides, key, message in (
        (settings, None, "several models, under 'ema' and 'model'"),
        (settings, "net", "no state_key 'net'. It has: model, ema"),
        ({}, "ema", r"wte.weight is \(320, 64\), and the base's is \(258, 64\)"),
        ({"vocab_size": 320}, "ema", "differ, and the base ties them"),
    ):
        with pytest.raises(EvaluationError, match=message):
            run(tmp_path, given | {"state_key": key, "engine_options": {"hf_overrides": overrides}})
    for key, model in models.items():
        rows = run(
            tmp_path, given | {"state_key": key, "engine_options": {"hf_overrides": settings}}
        )
        assert rows["nll"][0] == pytest.approx(expected_nll(model, TOKENIZER), rel=1e-6)


def has_former_fingerprint(folder, names, base):
    """Results are stored under a hash of these files and of the base's config."""
    given = FolderSource.of(Location.parse(str(folder)), dict.fromkeys(names, 0))
    config = FolderSource.of(Location.parse(str(base)), {"config.json": 0})
    former = digest(["restored", given.fingerprint, config.fingerprint, None, "{}"])
    return find_checkpoint(ray_eval.Model(source=folder, base=str(base))).fingerprint == former


def test_a_checkpoints_own_config_counts_and_its_base_gives_the_tokenizer(tmp_path):
    base, rope = base_in(tmp_path), {"rope_type": "default", "rope_theta": 100.0}
    models = {
        "changed": tiny.model("llama", 1, rope_parameters=rope, num_hidden_layers=1),
        "same": tiny.model("llama", 2, use_cache=False),
        "settings": tiny.model("llama", 3),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    (tmp_path / "settings/config.json").write_text('{"model_type": "llama", "rate": 0.1}')
    models["changed/model.safetensors"] = models["changed"]
    results = run(tmp_path, [{"source": tmp_path / n, "base": base, "name": n} for n in models])
    expected = {name: expected_nll(model, TOKENIZER) for name, model in models.items()}
    assert dict(results["model", "nll"].rows()) == pytest.approx(expected, rel=1e-6)
    for name, is_kept in ("changed", False), ("same", True), ("settings", True):
        assert has_former_fingerprint(tmp_path / name, ["model.safetensors"], base) == is_kept


def test_verls_config_is_found_in_its_subfolder(tmp_path):
    model = tiny.model("llama", 1, rope_parameters={"rope_type": "default", "rope_theta": 100.0})
    model.config.save_pretrained(tmp_path / "actor/huggingface")
    torch.save(model.state_dict(), tmp_path / "actor/model_world_size_1_rank_0.pt")
    results = run(tmp_path, [{"source": tmp_path / "actor", "base": base_in(tmp_path)}])
    assert results["nll"][0] == pytest.approx(expected_nll(model, TOKENIZER), rel=1e-6)


@pytest.mark.long
def test_a_checkpoints_own_config_goes_with_its_bases_code(tmp_path):
    base = base_in(tmp_path)
    (base / "modeling_own.py").write_text(
        "import transformers\n"
        "class Own(transformers.LlamaForCausalLM):\n"
        "    config_class = transformers.LlamaConfig\n"
    )
    code = {"auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | code))
    model = tiny.model("llama", 1, rms_norm_eps=0.5, **code)
    model.config.save_pretrained(tmp_path / "own")
    torch.save(model.state_dict(), tmp_path / "own/model.pt")
    results = run(tmp_path, [{"source": tmp_path / "own", "base": base, "trust_remote_code": True}])
    assert results["nll"][0] == pytest.approx(expected_nll(model, TOKENIZER), rel=1e-6)


def test_the_folder_above_deepspeeds_checkpoints_is_named_as_such(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/latest").write_text("global_step10")
    with pytest.raises(ray_eval.InputError, match=r"run/global_step\*"):
        run(tmp_path, [{"source": tmp_path / "run", "base": base_in(tmp_path)}])


def test_an_optimizers_files_are_not_weights(tmp_path):
    model, base = tiny.model("llama", seed=1), base_in(tmp_path)
    weights = model.state_dict()
    adam = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": []}
    zero = {"optimizer_state_dict": {"single_partition_of_fp32_groups": torch.ones(3)}}
    folders = {
        "deepspeed": {"mp_rank_00_model_states.pt": {"module": weights}}
        | {f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt": zero for rank in (0, 1)},
        "verl": {
            "model_world_size_1_rank_0.pt": weights,
            "optim_world_size_1_rank_0.pt": adam,
            "extra_state_world_size_1_rank_0.pt": {"rng": {"cpu": torch.get_rng_state()}},
        },
        "lone": {"model.pt": {"model": weights}, "optim.pt": adam},
        "any name": {"optimized.pt": weights, "adam-0.pt": adam, "adam-1.pt": adam},
    }
    for name, files in folders.items():
        (tmp_path / name).mkdir()
        for file, content in files.items():
            torch.save(content, tmp_path / name / file)
    results = run(tmp_path, [{"source": tmp_path / name, "base": base} for name in folders])
    expected = [expected_nll(model, TOKENIZER)] * len(folders)
    assert results["nll"].to_list() == pytest.approx(expected, rel=1e-6)
    # It was scored correctly before. The ranks' shares are large, and are not even hashed.
    assert has_former_fingerprint(tmp_path / "lone", folders["lone"], base)
    assert has_former_fingerprint(tmp_path / "deepspeed", ["mp_rank_00_model_states.pt"], base)


def without_a_weight(path):
    state = prefixed(tiny.model("llama"), "module.")
    del state["module.model.layers.1.mlp.up_proj.weight"]
    return saved(state, path)


def cut_short(path):
    file = next(distributed(tiny.model("llama"), path).glob("*.distcp"))
    file.write_bytes(file.read_bytes()[:5000])
    return path


def with_a_trap(path):
    distributed(tiny.model("llama"), path)
    (path / ".metadata").write_bytes(pickle.dumps(Trap(path.with_name("ran"))))
    return path


def scripted(path):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch cannot write TorchScript")
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(path)
    return path


FAULTS = {
    "lack 1 weights, such as model.layers.1.mlp.up_proj.weight": without_a_weight,
    "does not use 9 weights": lambda p: distributed(tiny.model("llama", num_hidden_layers=3), p),
    r"lack \d+ weights": lambda path: saved(tiny.model("gpt2", vocab_size=258).state_dict(), path),
    "distcp is missing or truncated": cut_short,
    "no dict of whole tensors": with_a_trap,
    "no dict of whole tensors. Save": lambda path: saved(tiny.model("llama"), path),
    "TorchScript, which is code": scripted,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("message", FAULTS)
def test_what_is_wrong_with_a_checkpoint_is_an_error(tmp_path, message):
    source = FAULTS[message](tmp_path / "ckpt.pt")
    with pytest.raises(EvaluationError, match=f"ckpt.pt.*{message}"):
        run(tmp_path, {"source": source, "base": base_in(tmp_path)})
    assert not (tmp_path / "ran").exists()


def test_a_base_is_asked_for(tmp_path):
    model = tiny.model("llama")
    for source in saved(model.state_dict(), tmp_path / "a.pt"), distributed(model, tmp_path / "b"):
        with pytest.raises(InputError, match=r"without their architecture.*--base"):
            run(tmp_path, source)


def test_a_glob_makes_a_series_and_waits_for_what_is_not_whole(tmp_path):
    folder = distributed(tiny.model("llama", seed=1), tmp_path / "run/step-10")
    shutil.copytree(folder, tmp_path / "run/step-20", ignore=shutil.ignore_patterns(".metadata"))
    whole = saved(tiny.model("llama", seed=2).state_dict(), tmp_path / "run/step-30.pt")
    (tmp_path / "run/step-40.pt").write_bytes(whole.read_bytes()[:-100])
    (tmp_path / "run/step-50.log").touch()
    results = run(tmp_path, {"source": f"{tmp_path}/run/step-*", "base": base_in(tmp_path)})
    assert sorted(results["step"]) == [10, 30]
    waiting = ray_eval.open(tmp_path / "out").outcomes.filter(outcome="waiting").collect()
    assert waiting["reason"].to_list() == [".metadata is absent", "step-40.pt is truncated"]
