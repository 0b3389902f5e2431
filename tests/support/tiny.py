"""Tiny random models and tokenizers."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

LIMIT = 32
SHAPE = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": LIMIT,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def byte_tokenizer(specials, merges=()):
    """Token n is byte n. `specials` is none, eos, has-bos or adds-bos."""
    vocabulary = {c: byte for byte, c in bytes_to_unicode().items()}
    vocabulary |= {a + b: 256 + n for n, (a, b) in enumerate(merges)}
    backend = Tokenizer(models.BPE(vocabulary, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    names = {} if specials == "none" else {"eos_token": "</s>"}
    names |= {"bos_token": "<s>"} if "bos" in specials else {}
    backend.add_special_tokens(list(names.values()))
    if specials == "adds-bos":
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **names)


def byte_fallback_tokenizer():
    """Like Llama 2's: it puts a space in front, and spells what it does not know in bytes."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(
        ["the cat sat on the mat"], trainers.BpeTrainer(show_progress=False)
    )
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(trained.get_vocab())]
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def model(architecture, seed=0, **settings):
    """The weights are large enough for each prediction to depend on its context."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(architecture, **(SHAPE | settings))
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save(folder, architecture, tokenizer=None, **settings):
    model(architecture, **settings).save_pretrained(folder)
    (tokenizer or byte_tokenizer("eos")).save_pretrained(folder)
    return folder
