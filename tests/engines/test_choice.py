import re

import pytest

from ray_eval.core import machine
from ray_eval.core.errors import InputError, is_out_of_memory
from ray_eval.engines import choice, hardware
from ray_eval.engines.declaration import Request
from ray_eval.engines.hardware import Device

H100, T4, CPU = Device("gpu"), Device("gpu", has_bfloat16=False), Device("cpu")
LINEAR = {"layer_types": ["linear_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("own", "quantization", "config", "engine", "device", "expected"),
    [
        ("bfloat16", None, {}, "auto", H100, "bfloat16"),
        ("float16", None, {}, "auto", H100, "float16"),
        ("float32", None, {}, "auto", H100, "float32"),
        ("float32", "gguf", {}, "torch", T4, "float32"),
        ("bfloat16", None, {}, "auto", T4, "float16"),
        ("bfloat16", None, {"model_type": "gemma3_text"}, "auto", T4, "float32"),
        ("float16", None, {"model_type": "gemma2"}, "auto", H100, "bfloat16"),
        ("float32", "fp8", {}, "auto", H100, "bfloat16"),
        ("float32", "compressed-tensors", {}, "auto", T4, "float16"),
        ("float32", "gptq", {}, "auto", H100, "float16"),
        ("float32", "awq", {"model_type": "gemma2"}, "vllm", H100, "bfloat16"),
        ("bfloat16", None, {}, "auto", CPU, "float32"),
        ("float32", "fp8", {}, "auto", CPU, "bfloat16"),
        ("float32", "fp8", {}, "torch", CPU, "float32"),
        ("bfloat16", None, LINEAR, "vllm", CPU, "bfloat16"),
        ("bfloat16", None, LINEAR, "auto", CPU, "float32"),
    ],
)
def test_auto_picks_a_dtype_that_the_engine_takes(
    own, quantization, config, engine, device, expected
):
    request = Request("m", engine, {}, config=config, own_dtype=own, quantization=quantization)
    assert choice.candidates(request)[0].auto_dtype(request, device) == expected


BOTH, TORCH_ALONE = ["vllm", "torch"], ["torch"]
ALL = [*BOTH, "llama-cpp"]
GGUF = {"format": "gguf"}
FP8 = {"options": {"quantization": "fp8"}}
LONG_ROPE = {"crosses_long_rope": True}
DYNAMIC_ROPE = {"crosses_dynamic_rope": True}
NO_KERNEL = {"vllm": "it has no kernel"}


def choose(engine, facts, installed, obstacles):
    request = Request("m", engine, **{"options": {}} | facts)
    chosen, remark = choice.choose(request, "cpu", installed, obstacles)
    return chosen.name + remark


@pytest.mark.parametrize(
    ("engine", "facts", "installed", "obstacles", "expected"),
    [
        ("auto", {}, BOTH, {}, "vllm$"),
        ("torch", {}, BOTH, {}, "torch$"),
        ("auto", {}, TORCH_ALONE, {}, "torch, since vLLM is not installed$"),
        ("auto", {}, BOTH, NO_KERNEL, "torch, since it has no kernel$"),
        ("vllm", {"is_match": True}, BOTH, NO_KERNEL, "vllm$"),
        ("auto", GGUF, ALL, {}, "llama-cpp$"),
        ("auto", GGUF, BOTH, {}, "torch, since llama.cpp is not installed$"),
        ("auto", GGUF, ALL, {"llama-cpp": "it lacks this"}, "torch, since it lacks this$"),
        ("auto", GGUF | {"dtype": "float16"}, ALL, {}, "torch, since .*cannot compute in float16$"),
        ("auto", GGUF | {"options": {"hf_overrides": {}}}, ALL, {}, "torch, since .*'hf_overr"),
        ("auto", {}, ["llama-cpp", "torch"], {}, "torch, since vLLM is not installed$"),
        ("vllm", {"format": "module"}, BOTH, {}, "torch$"),
        ("auto", {"options": {"attn_implementation": "eager"}}, BOTH, {}, "torch, since .*attn_"),
        ("auto", DYNAMIC_ROPE, BOTH, {}, "torch, since vLLM has no dynamic"),
        ("auto", LONG_ROPE, BOTH, {}, "torch, since vLLM gives short windows"),
        ("auto", LONG_ROPE | FP8, BOTH, {}, "vllm; vLLM gives short windows"),
        ("vllm", LONG_ROPE, BOTH, {}, "vllm; vLLM gives short windows"),
    ],
)
def test_the_first_engine_that_can_run_is_chosen(engine, facts, installed, obstacles, expected):
    assert re.match(expected, choose(engine, facts, installed, obstacles))


@pytest.mark.parametrize(
    ("engine", "facts", "installed", "obstacles", "message"),
    [
        ("vllm", {}, TORCH_ALONE, {}, "vLLM is not installed. Install the extra 'vllm'"),
        ("vllm", {}, BOTH, NO_KERNEL, "it has no kernel. Use another engine"),
        ("vllm", {"format": "gguf"}, BOTH, {}, "vLLM does not take GGUF files"),
        ("vllm", DYNAMIC_ROPE, BOTH, {}, "no dynamic rotary scaling"),
        ("auto", FP8, TORCH_ALONE, {}, "not installed, and .*'quantization'. Install the extra"),
        ("auto", {"options": {"hf_overides": {}}}, TORCH_ALONE, {}, "Did you mean 'hf_overrides'"),
        ("auto", GGUF | {"config": {"model_type": "gemma4"}}, BOTH, {}, "misreads a Gemma 4"),
        ("llama-cpp", {}, ALL, {}, "does not take models in Transformers' format"),
        ("auto", {"options": {"spec_model": "m"}}, BOTH, {}, "speculative decoding"),
        ("torch", {"options": {"tensor_parallel_size": 2}}, BOTH, {}, "pipeline_parallel_size"),
    ],
)
def test_a_model_that_no_engine_runs_is_refused(engine, facts, installed, obstacles, message):
    with pytest.raises(InputError, match=message):
        choose(engine, facts, installed, obstacles)


@pytest.mark.parametrize(("cards", "has"), [([9], True), ([8, 7], False), ([7], False)])
def test_bfloat16_goes_by_the_oldest_card(monkeypatch, cards, has):
    monkeypatch.setattr(machine, "gpu_files", lambda: [str(cards)])
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(cards))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda card: (cards[card], 5))
    assert hardware.device_of("gpu") == Device("gpu", has)


def test_an_allocation_that_fails_in_cublas_is_out_of_memory():
    told = "CUDA error: CUBLAS_STATUS_{} when calling `cublasCreate(handle)`"
    assert is_out_of_memory(RuntimeError(told.format("ALLOC_FAILED")))
    assert not is_out_of_memory(RuntimeError(told.format("EXECUTION_FAILED")))
