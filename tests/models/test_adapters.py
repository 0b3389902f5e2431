"""Adapters as PEFT saves them, against the model that PEFT loads."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import ray_eval
from ray_eval.steps.fixes import fixes_to_model
from tests.conftest import needs_vllm
from tests.support import reference, tiny, vllm_process
from tests.support.corpora import letters, write_jsonl
from tests.support.finding import find_checkpoint
from tests.support.on_vllm import DEVICE, model_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TEXTS = [letters(40), letters(20) + "<a>b<c>"]
BASE = 258
SOME = list(range(97, 110))
BOTH = ["embed_tokens", "lm_head"]
TYING = {"ensure_weight_tying": True}
# Each has its number of embeddings, its settings, and whether a tie in its base can bear on it.
ADAPTERS = {
    "plain": (BASE, {}, False),
    "tokens": (BASE, {"trainable_token_indices": SOME}, True),
    "on the embeddings": (BASE, {"target_modules": ["embed_tokens"]}, True),
    "on the head": (BASE, {"target_modules": ["lm_head"]}, True),
    "on both": (BASE, {"target_modules": BOTH, "use_dora": True}, True),
    "on both, tied": (BASE, {"target_modules": ["embed_tokens"], **TYING}, True),
    "a copy of the head": (BASE, {"modules_to_save": ["lm_head"]}, False),
    "copies, tied": (BASE, {"modules_to_save": ["embed_tokens"], **TYING}, True),
    "added rows": (259, {}, True),
    "added copies": (264, {"modules_to_save": BOTH}, True),
    "added tokens": (259, {"trainable_token_indices": {"embed_tokens": [257, 258]}}, True),
    "added, on the embeddings": (259, {"target_modules": ["embed_tokens"]}, True),
    "padding cut off": (257, {"modules_to_save": BOTH}, True),
}


def save_adapter(folder, base, kind, **saving):
    """Returns the loss of `TEXTS` under the model that PEFT loads from it."""
    size, settings, _ = ADAPTERS[kind]
    tokenizer = tiny.byte_tokenizer("eos")
    if size > BASE:
        tokenizer.add_tokens(["<a>", "<c>"])

    def resized():
        model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
        model.resize_token_embeddings(size)
        return model

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, **{"target_modules": ["q_proj"]} | settings)
    trained = peft.get_peft_model(resized(), config)
    for weight in trained.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    trained.save_pretrained(folder, **saving)
    tokenizer.save_pretrained(folder)
    loaded = peft.PeftModel.from_pretrained(resized(), folder).eval()
    return sum(reference.losses(loaded, reference.windows("sliding", TEXTS, tokenizer, tiny.LIMIT)))


def run(folder, models, device="cpu"):
    corpus = write_jsonl(folder / "texts.jsonl", TEXTS)
    job = {"models": models, "corpora": [corpus], "out": folder / "out", "device": device}
    return ray_eval.run(job | {"executor": "local"})


def check_adapters(folder, base, kinds, **saving):
    expected = {kind: save_adapter(folder / kind, base, kind, **saving) for kind in kinds}
    results = run(folder, [model_of(folder / kind, "torch") | {"name": kind} for kind in kinds])
    assert dict(results["model", "nll"].rows()) == pytest.approx(expected, rel=1e-5)
    assert dict(results["model", "vocabulary"].rows()) == {k: ADAPTERS[k][0] for k in kinds}


@pytest.mark.parametrize("is_tied", [True, False])
def test_whatever_it_does_to_the_embeddings(tmp_path, is_tied):
    base = tiny.save(tmp_path / "base", "llama", tie_word_embeddings=is_tied)
    check_adapters(tmp_path, base, ADAPTERS)

    # Only some of the results that earlier versions stored may be wrong.
    for kind, (_, _, depends_on_tying) in ADAPTERS.items():
        checkpoint = find_checkpoint(ray_eval.Model(source=tmp_path / kind))
        is_fixed = bool(fixes_to_model(checkpoint, "torch", "sliding"))
        assert is_fixed == (is_tied and depends_on_tying), kind


@pytest.mark.parametrize(
    ("architecture", "saving"),
    [
        ("gemma2", {"safe_serialization": False}),  # it scales its embeddings
        ("phi", {"save_embedding_layers": False}),  # its head has a bias
    ],
)
def test_other_architectures_and_ways_of_saving(tmp_path, architecture, saving):
    base = tiny.save(tmp_path / "base", architecture)
    kinds = ["tokens", "added tokens", "added copies", "added, on the embeddings"]
    check_adapters(tmp_path, base, kinds, **saving)


@needs_vllm
@pytest.mark.long
def test_on_vllm_beside_its_base(tmp_path):
    base = tiny.save(tmp_path / "base", "llama", tie_word_embeddings=True)
    expected = {"base": sum(reference.evaluate(base, "sliding", TEXTS, tiny.LIMIT))}
    for kind in "tokens", "copies, tied", "added copies", "added tokens":
        expected[kind] = save_adapter(tmp_path / kind, base, kind)
    models = [model_of(tmp_path / name) | {"name": name} for name in expected]
    with vllm_process.started(vllm_process.with_torchvision) as apart:
        results = apart(run, tmp_path, models, DEVICE)
    assert set(results["engine"]) == {"vllm"}
    assert dict(results["model", "nll"].rows()) == pytest.approx(expected, rel=1e-5)


def test_what_cannot_be_merged_or_read_is_refused(tmp_path, llama):
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapter = tmp_path / "adapter"
    peft.get_peft_model(tiny.model("llama"), settings).save_pretrained(adapter)
    model = model_of(adapter, "torch") | {"base": llama}
    with pytest.raises(ray_eval.EvaluationError, match="a learned prompt"):
        run(tmp_path, [model])
    (adapter / "adapter_model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ray_eval.InputError, match=r"adapter_model\.safetensors cannot be read"):
        run(tmp_path, [model])
