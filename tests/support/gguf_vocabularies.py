"""GGUF files that hold only a vocabulary, and SentencePiece's kind in Transformers."""

import gguf
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from ray_eval.check.gguf_file import describe_tokenizer

_MERGES = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("▁", "▁")]
_CONTROL = ["<s>", "</s>", "<|endoftext|>", "<|end|>"]
_USER_DEFINED = ["<|user|>"]
_STRIPPING = ["</s>", "<|end|>", "<|user|>"]  # as in Phi-3


def sentencepiece(*, strips=False, has_bytes=True):
    """Like Llama 2's, it puts a space before a text and after each added token."""
    pieces = ["<unk>", *_CONTROL, *_USER_DEFINED]
    pieces += [f"<0x{byte:02X}>" for byte in range(256) if has_bytes]
    pieces += [*"▁athe1é語", *(left + right for left, right in _MERGES)]
    ids = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(ids, _MERGES, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    for name in "<unk>", *_CONTROL, *_USER_DEFINED:
        how = {"rstrip": strips and name in _STRIPPING, "special": name not in _USER_DEFINED}
        backend.add_tokens([AddedToken(name, normalized=False, **how)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def describe_sentencepiece(writer, tokenizer):
    pieces = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    kinds = {piece: "BYTE" for piece in pieces if piece.startswith("<0x")} | {"<unk>": "UNKNOWN"}
    kinds |= dict.fromkeys(_CONTROL, "CONTROL") | dict.fromkeys(_USER_DEFINED, "USER_DEFINED")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_scores([-float(rank) for rank in range(len(pieces))])
    writer.add_token_types([gguf.TokenType[kinds.get(piece, "NORMAL")] for piece in pieces])


def write(path, tokenizer, describe=describe_tokenizer, **facts):
    """`facts` are named as the writer's methods are, and replace what `describe` wrote."""
    writer = gguf.GGUFWriter(path, "llama")
    describe(writer, tokenizer)
    for name, value in facts.items():
        getattr(writer, f"add_{name}")(value)
    for step in "header", "kv_data", "tensors":
        getattr(writer, f"write_{step}_to_file")()
    writer.close()
    return path
