"""Models and tokenizers that are not what they seem."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support import tiny

ASCII = [chr(code) for code in range(33, 127)]
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
TURNS = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{% endfor %}"


def wrapped(backend, **specials):
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", **specials)


def byte_level(letters=None, merges=(), normalizer=None, **settings):
    """Without all 256 letters, it drops the other bytes."""
    letters = letters or sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = ["<s>", *letters, *map("".join, merges)]
    backend = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, list(merges), **settings))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if normalizer:
        backend.normalizer = normalizer
    return wrapped(backend)


def dropping():
    return byte_level([*ASCII, "Ġ", "Ċ"])


def with_unknown():
    """It fuses what is not ASCII into <unk>, as SentencePiece does without byte fallback."""
    pieces = [("<s>", 0.0), ("<unk>", 0.0), *((letter, -1.0) for letter in [*ASCII, " ", "\n"])]
    return wrapped(Tokenizer(models.Unigram(pieces, 1)), unk_token="<unk>")


def composing():
    return byte_level(normalizer=normalizers.NFC())


def with_dropout(dropout=0.5):
    return byte_level(merges=[("a", "b")], dropout=dropout)


def with_tool_template():
    tokenizer = tiny.byte_tokenizer("eos")
    tokenizer.chat_template = {"default": TURNS, "tool_use": "{{ tools[0].name }}" + TURNS}
    return tokenizer


def add_weights(folder, **more):
    weights = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file(weights | more, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_fp8_scales(folder):
    """Each matrix is stored over a scale, and config.json does not say so."""
    scaled = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("proj.weight"):
            scale = weight.abs().max() / 448
            scaled |= {name: (weight / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    return add_weights(folder, **scaled)


def with_config(folder, **keys):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | keys))
    return folder
