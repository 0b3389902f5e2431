"""The column `parameters`, against a plain Transformers load."""

import json
import random

import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import ray_eval
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.parameters import count_in_gguf, count_in_module
from ray_eval.engines.torch.counting import count_parameters
from ray_eval.measures import loss
from ray_eval.steps import scorer
from tests.support import gguf_models, multimodal, runs, tiny
from tests.support.engines import uniform
from tests.support.sampled import Bench, records
from tests.support.training import CORPUS, PROTOCOL, TEXTS

OWN_CODE = """
import random
import torch
from transformers import LlamaForCausalLM

class Own(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.more = torch.nn.Parameter(torch.rand(7, device="cpu") * random.random())
"""


def size(model):
    return sum(weight.numel() for weight in model.parameters())


def plain(folder, **settings):
    return size(AutoModelForCausalLM.from_pretrained(folder, **settings))


def counted(folder, **keys):
    return count_parameters(EngineSpec("vllm", str(folder), "float32", "cpu", 8, **keys))


def edit_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def stored(folder, models):
    return ray_eval.run(runs.job_in(folder, TEXTS) | {"models": models})["parameters"].to_list()


def test_each_model_of_a_job_gets_its_own(tmp_path, llama, gpt2):
    cut = {"num_hidden_layers": 1}
    gguf_models.write(gguf_models.model(), tmp_path / "m.gguf", split_max_tensors=12)
    models = [
        llama,
        gpt2,
        {"source": llama, "name": "cut", "engine_options": {"hf_overrides": cut}},
        tmp_path / "m-00001-of-00002.gguf",
        {"factory": lambda: tiny.model("gpt2"), "tokenizer": gpt2, "name": "made"},
    ]
    expected = [plain(llama), plain(gpt2), plain(llama, **cut), size(gguf_models.model())]
    assert stored(tmp_path, models) == [*expected, plain(gpt2)]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("trained_whole", [None, ["lm_head"]])
def test_a_merged_model_keeps_a_tie_that_its_adapter_leaves(tmp_path, trained_whole):
    base = tiny.save(tmp_path / "base", "llama", tie_word_embeddings=True)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=trained_whole)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1
    adapted.save_pretrained(tmp_path / "adapter")
    assert stored(tmp_path, tmp_path / "adapter") == [size(adapted.merge_and_unload())]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("change", [0, 1])
def test_files_that_hold_a_tied_head_twice(tmp_path, name, change):
    model = tiny.model("llama", tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    save = torch.save if name.endswith(".bin") else safetensors.torch.save_file
    save(model.state_dict() | {"lm_head.weight": model.lm_head.weight + change}, tmp_path / name)
    assert counted(tmp_path) == plain(tmp_path)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_a_multimodal_model(tmp_path, architecture):
    multimodal.model(architecture).save_pretrained(tmp_path)
    assert counted(tmp_path) == plain(tmp_path)


def test_a_quantized_copy_counts_as_its_original(tmp_path, llama):
    tiny.model("llama").config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": "gptq", "bits": 4})
    assert counted(tmp_path) == plain(llama)


def test_own_code_runs_only_if_trusted_and_leaves_the_random_state(tmp_path, llama):
    tiny.save(tmp_path, "llama")
    (tmp_path / "own.py").write_text(OWN_CODE)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Own"})
    assert counted(tmp_path) == plain(llama)
    before = torch.get_rng_state().tolist(), random.getstate()
    assert counted(tmp_path, trust_remote_code=True) == plain(llama) + 7
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


def test_what_transformers_cannot_build_has_none(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unheard-of"}')
    assert counted(tmp_path) is None


def test_a_gguf_file_counts_no_rope_factors_or_drafting_layers(tmp_path):
    model = gguf_models.model("phi3")
    more = {"rope_freqs.weight": torch.ones(16), "blk.2.nextn.enorm.weight": torch.ones(64)}
    drafting = {"block_count": 3, "nextn_predict_layers": 1}
    file = gguf_models.write(model, tmp_path / "m.gguf", drafting, more=more)
    assert count_in_gguf(str(file)) == size(model)


def test_a_live_module(gpt2):
    evaluator = ray_eval.Evaluator(CORPUS, tiny.byte_tokenizer("eos"), PROTOCOL)
    assert evaluator(tiny.model("gpt2"))["parameters"].item() == plain(gpt2)


@pytest.mark.parametrize("weight", [torch.ones(4, dtype=torch.uint8), torch.ones(0)])
def test_a_module_whose_weights_are_packed_or_elsewhere_has_none(weight):
    module = torch.nn.Linear(2, 2)
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    assert count_in_module(module) is None


def of_size(count):
    engine = uniform()
    engine.parameters = count
    return engine


def test_sums_from_before_the_column_are_reused(tmp_path, monkeypatch):
    some = records(30)
    bench = Bench(tmp_path, some[:20])
    with monkeypatch.context() as patch:
        patch.delitem(loss._FACTS, "parameters")
        bench.run(engine=of_size(5))
    bench.records = some[:10]
    assert (bench.run(engine=of_size(5))["parameters"], bench.scored) == (None, 0)
    bench.records = some[:10] + some[20:] + some[10:20]
    assert bench.run(engine=of_size(5))["parameters"] == 5
    assert bench.scored == sum(len(record["text"]) for record in some[20:])


def test_shards_from_before_the_column_are_finished(tmp_path, monkeypatch):
    table_of = scorer.shard_table

    def first_as_before(scored, sums):
        table = table_of(scored, sums)
        return table.drop_columns("parameters") if scored.shard.start == 0 else table

    monkeypatch.setattr(scorer, "shard_table", first_as_before)
    bench = Bench(tmp_path, records(500))
    assert bench.run(engine=of_size(5))["parameters"] == 5
    bench.records = bench.records[:-1]
    assert (bench.run(engine=of_size(5))["parameters"], bench.scored) == (5, 0)
