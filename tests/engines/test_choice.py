import pytest

from ray_eval.core import machine
from ray_eval.core.errors import is_out_of_memory
from ray_eval.engines import choice, hardware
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
    request = choice.Request("m", engine, {}, False, config=config, quantization=quantization)
    assert choice.auto_dtype(request, own, device) == expected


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
