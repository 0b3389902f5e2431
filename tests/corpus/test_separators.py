"""A stream of ids has the documents that its writer separated, whatever the tokenizer's EOS."""

import re

import pytest

from ray_eval import InputError
from ray_eval.corpus import pieces
from tests.corpus.test_pretokenized import MEASURES, TEXTS, read, scored
from tests.support import tiny
from tests.support import token_files as write
from tests.support.corpora import write_jsonl

CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|doc|>", "<|pad|>"]
LLAMA_3 = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"]
TOKENIZERS = {
    "zephyr": (["<s>", "</s>"], {"bos_token": "<s>", "eos_token": "</s>"}),
    "qwen": (CHATML, {"eos_token": "<|im_end|>"}),
    "qwen-base": (CHATML, {"eos_token": "<|endoftext|>"}),
    "smollm": (CHATML, {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}),
    "llama": (LLAMA_3, {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}),
}
CHAT = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"


def tokenizer_like(family):
    tokens, roles = TOKENIZERS[family]
    tokenizer = tiny.byte_tokenizer("none")
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.add_special_tokens(roles)
    return tokenizer


def shard(folder, tokenizer, text):
    return write.numpy(folder / "val.npy", tokenizer(text).input_ids)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("qwen", "{}<|endoftext|>"),
        ("qwen", "<|endoftext|>{}"),
        ("qwen", "{}<|im_end|>"),
        ("qwen", "{}<|im_end|><|pad|><|pad|>"),
        ("qwen", "{}<|doc|>"),
        ("qwen", "<|doc|>{}"),
        ("smollm", "{}<|endoftext|>"),
        ("smollm", "<|im_start|>{}"),
        ("smollm", "<|im_start|>{}<|im_end|>"),
        ("zephyr", "<s>{}</s></s></s>"),
        ("llama", "{}<|end_of_text|>"),
        ("llama", "<|begin_of_text|>{}"),
        ("llama", "<|begin_of_text|>{}<|end_of_text|>"),
        ("llama", "<|begin_of_text|>{}<|eot_id|>"),
    ],
)
def test_each_text_is_a_document(tmp_path, monkeypatch, family, form):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)
    tokenizer = tokenizer_like(family)
    source = shard(tmp_path, tokenizer, "".join(map(form.format, TEXTS)))
    ids = [one.tokens.ids.tolist() for one in read(source, tokenizer)]
    assert ids == [list(text.encode()) for text in TEXTS]


def test_a_shard_of_qwens_gives_the_figures_of_its_text(tmp_path):
    tokenizer = tokenizer_like("qwen")
    model = tiny.save(tmp_path / "model", "llama", tokenizer, vocab_size=len(tokenizer))
    source = shard(tmp_path, tokenizer, "<|endoftext|>".join(TEXTS))
    results = scored(tmp_path, model, [write_jsonl(tmp_path / "text.jsonl", TEXTS), source])
    assert results["documents"].to_list() == [len(TEXTS)] * 2
    assert len(results.select(MEASURES).unique()) == 1


@pytest.mark.parametrize("family", ["qwen", "qwen-base", "smollm"])
def test_a_chat_is_not_cut_at_its_turns(tmp_path, family):
    tokenizer = tokenizer_like(family)
    source = shard(tmp_path, tokenizer, "".join(f"{CHAT.format(t)}<|endoftext|>" for t in TEXTS))
    texts = [one.text for one in read(source, tokenizer)]
    assert texts == [f"user\nHi\nassistant\n{text}\n" for text in TEXTS]


def test_a_chat_whose_turns_end_with_eos_is_not_cut_at_them(tmp_path):
    tokenizer = tokenizer_like("zephyr")
    chats = [f"<s><|user|>\nHi</s>\n<|assistant|>\n{text}</s>\n" for text in TEXTS]
    found = [one.text for one in read(shard(tmp_path, tokenizer, "".join(chats)), tokenizer)]
    assert found == [re.sub("</?s>", "", chat) for chat in chats]


def test_texts_that_are_packed_into_blocks_after_a_bos_are_not_chats(tmp_path):
    tokenizer = tokenizer_like("zephyr")
    source = shard(tmp_path, tokenizer, ("<s>" + "".join(f"{text}</s>" for text in TEXTS)) * 3)
    assert [one.text for one in read(source, tokenizer)] == [*TEXTS] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CHAT * 3, "turns end with '<|im_end|>' (id 258), and nothing ends a chat"),
        ("a<|doc|>b<|doc|>c", "'<|doc|>' (id 259), which may or may not separate"),
    ],
)
def test_a_doubtful_separator_is_named_unless_the_protocol_needs_none(tmp_path, text, message):
    tokenizer = tokenizer_like("qwen")
    source = shard(tmp_path, tokenizer, text)
    with pytest.raises(InputError, match=re.escape(message)):
        read(source, tokenizer)
    as_it_lies = [token for one in read(source, tokenizer, "gptq") for token in one.tokens.ids]
    assert as_it_lies == tokenizer(text).input_ids
