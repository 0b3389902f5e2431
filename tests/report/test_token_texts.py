"""Tokens that are part of a character, and tokens that are written from right to left."""

import pytest

import ray_eval
from ray_eval.models.tokenizers import load_llama_cpp_tokenizer
from ray_eval.report.tokens import in_context
from tests.support import runs, tiny, two_models
from tests.support.gguf_vocabularies import describe_sentencepiece, sentencepiece, write
from tests.support.pages import written

HINDI = "नावपानीघरछोटा"


@pytest.mark.parametrize("library", ["tokenizers", "llama.cpp"])
@pytest.mark.parametrize("kind", ["byte-level", "byte fallback"])
def test_part_of_a_character_is_given_as_bytes(tmp_path, kind, library):
    original = tiny.byte_tokenizer("has-bos", [("t", "h")])
    facts = {"tokenizer_pre": "gpt-2"}
    if kind == "byte fallback":
        original = sentencepiece()
        facts = {"describe": describe_sentencepiece}
    if library == "tokenizers":
        tokenizer = runs.converted(original)
    else:
        tokenizer = load_llama_cpp_tokenizer(str(write(tmp_path / "v.gguf", original, **facts)))
    ids = original.encode("नाव", add_special_tokens=False)[-9:]  # e0 a4 a8, e0 a4 be, e0 a4 b5
    assert tokenizer.decode_next(ids[:3], ids[3]) == ("न", r"\xe0")
    assert tokenizer.decode_next(ids[:5], ids[5]) == (r"न\xe0\xa4", r"\xbe")
    assert tokenizer.decode_next(ids[1:6], *ids[6:]) == ("ा", "व")
    assert tokenizer.decode_next(ids[:4], 10**6) == (r"न\xe0", "")


def test_a_gates_worst_tokens_are_shown_as_bytes(tmp_path):
    tokenizer = tiny.byte_tokenizer("eos")
    for name, model in ("p", tiny.model("llama")), ("q", two_models.nudged(tiny.model("llama"))):
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    job = runs.job_in(tmp_path, [{"text": HINDI}]) | {"keep_tokens": False}
    worst = runs.compared(job, tmp_path / "p", tmp_path / "q")["worst_tokens"]
    ray_eval.run(job | {"models": tmp_path / "p", "confidence": True})
    costliest = ray_eval.open(job["out"]).costliest_tokens.collect()

    for tokens in worst, costliest:
        assert len(tokens) == len(HINDI.encode())
        for at, before, token in tokens["position", "text_before", "token"].rows():
            partial = "".join(rf"\x{byte:x}" for byte in HINDI.encode()[at - at % 3 : at])
            assert before == HINDI[max(at - 22, 0) // 3 : at // 3] + partial
            assert token == rf"\x{HINDI.encode()[at]:x}"
        assert "\ufffd" not in "".join(tokens["top_token"])
    page = written(job["out"]).read_text()
    assert (f"⟦{worst['token'][0]}⟧" in page, "\ufffd" in page) == (True, False)


def test_the_text_before_a_token_is_not_cut_inside_an_escape():
    token = {"text_before": r"\xe0" + "a" * 30, "token": "\N{COMBINING ACUTE ACCENT}"}
    assert in_context(token) == token["text_before"] + "⟦◌\N{COMBINING ACUTE ACCENT}⟧"


def test_right_to_left_text_does_not_draw_in_the_brackets():
    assert in_context({"text_before": "של", "token": "ום"}) == "של\u200e⟦ום\u200e⟧"
