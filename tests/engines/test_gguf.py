import gguf
import numpy as np
import pytest
import torch

import ray_eval
from benchmarks.gguf_file import write_gguf
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.catalog import load_engine
from ray_eval.models.sources import size_on_disk
from ray_eval.models.tokenizers import load_tokenizer
from tests.support import qwen_gguf, reference, tiny
from tests.support.architectures import losses_of, random_windows
from tests.support.corpora import letters, write_jsonl
from tests.support.finding import find_checkpoint

Q4_0 = gguf.GGMLQuantizationType.Q4_0


def losses(file):
    spec = EngineSpec("torch", str(file), "float32", "cpu", tiny.LIMIT + 1)
    return losses_of(load_engine(spec), random_windows())


@pytest.fixture
def parts(tmp_path, llama):
    write_gguf(llama, tmp_path / "m.gguf", Q4_0, split_max_tensors=8)
    return sorted(tmp_path.glob("m-*.gguf"))


def test_a_split_quantized_file_scores_as_its_rounded_weights(parts):
    model = tiny.model("llama")
    for weight in model.parameters():
        if weight.dim() == 2:
            rounded = gguf.dequantize(gguf.quantize(weight.detach().numpy(), Q4_0), Q4_0)
            weight.data = torch.tensor(rounded)
    checkpoint = find_checkpoint(ray_eval.Model(source=parts[-1]))
    assert len(parts) == 3
    assert (checkpoint.context_limit, checkpoint.quantization) == (tiny.LIMIT, "gguf")
    assert size_on_disk(checkpoint.weights) == sum(part.stat().st_size for part in parts)
    expected = reference.losses(model, random_windows())
    assert losses(checkpoint.weights) == pytest.approx(expected, abs=1e-4)


def test_a_split_qwen3_5_scores_as_the_model_that_it_was_made_from(tmp_path):
    model, texts = qwen_gguf.model(), [letters(50)]
    tokenizer = tiny.byte_tokenizer("adds-bos", merges=[("a", "b")])
    qwen_gguf.write(model, tokenizer, tmp_path / "m.gguf", split_max_tensors=10)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) == 3
    job = {"models": parts[1], "corpora": write_jsonl(tmp_path / "texts.jsonl", texts)}
    results = ray_eval.run(job | {"out": tmp_path / "out", "engine": "torch"})
    expected = reference.losses(model, reference.windows("sliding", texts, tokenizer, tiny.LIMIT))
    assert results["nll"][0] == pytest.approx(sum(expected), rel=1e-5)


def test_it_brings_its_own_tokenizer(tmp_path):
    original = tiny.byte_tokenizer("adds-bos", merges=[("a", "b"), ("x", "y")])
    write_gguf(tiny.save(tmp_path / "m", "llama", original, vocab_size=260), tmp_path / "m.gguf")
    tokenizer = load_tokenizer(str(tmp_path / "m.gguf"), None, False)
    ids = tokenizer.encode(["abé"], parse_special_tokens=False).ids
    assert ids.tolist() == [256, *"é".encode()]
    assert (tokenizer.specials.bos, tokenizer.specials.adds_bos) == (259, True)


def test_llama_3s_rotary_factors_are_applied(tmp_path, llama):
    factors = np.linspace(1, 8, 16, dtype=np.float32)
    write_gguf(llama, tmp_path / "m.gguf", more={"rope_freqs.weight": factors})
    model = tiny.model("llama")
    model.model.rotary_emb.inv_freq /= torch.tensor(factors)
    expected = reference.losses(model, random_windows())
    assert losses(tmp_path / "m.gguf") == pytest.approx(expected, abs=1e-4)


def test_files_that_are_missing_renamed_or_not_gguf_are_refused(parts, tmp_path):
    parts[0].rename(tmp_path / "renamed.gguf")
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in (
        (parts[1].name, f"{parts[0].name}: no such file"),
        ("renamed.gguf", "is one of 3 parts"),
        ("pointer.gguf", "does not begin as a GGUF file"),
    ):
        with pytest.raises(ray_eval.InputError, match=message):
            find_checkpoint(ray_eval.Model(source=tmp_path / name))
