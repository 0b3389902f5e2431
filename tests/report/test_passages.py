"""Passages and token texts under real tokenizers, with losses that are chosen token by token."""

import math

import numpy as np
import pytest
from tokenizers import decoders
from transformers import AutoTokenizer

import ray_eval
from ray_eval.analysis.passages import costliest, gains
from ray_eval.core.patching import environment
from ray_eval.store.opening import open_store
from ray_eval.store.records import Result
from tests.support import pages, runs, s3, tiny
from tests.support.engines import Formula
from tests.support.legibility import least_contrast

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
RARE = "鬱"
FILLER = "The ferry leaves at six, and the lights are still on. " * 40
TEXTS = {
    "late": f"{FILLER}A sign said:{RARE}\n\n\u202eexit here. {FILLER}",
    "plain": "Übermorgen fährt kein Schiff.",
}
BITS = [8.1, 6.9, 8.9]


def scored(folder, name, tokenizer, bits_of, texts=TEXTS, protocol="sliding"):
    """A token costs what `bits_of` says, and otherwise nothing."""
    engine = Formula(lambda ids: [bits_of.get(n, 0) * math.log(2) for n in ids[1:]])
    records = [{"id": key, "text": text} for key, text in texts.items()]
    model = {"source": runs.without_weights(folder / name, tokenizer), "name": name}
    with runs.using(engine, 2000):
        job = runs.job_in(folder, records, protocol, 2048) | {"models": model}
        return ray_eval.run(job).row(0, named=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """GPT-2 pays for one character of three tokens alone, and SmolLM2 for one word."""
    folder = tmp_path_factory.mktemp("passages")
    gpt2, smol = map(AutoTokenizer.from_pretrained, (GPT2, SMOL))
    a = scored(folder, "gpt2", gpt2, dict(zip(gpt2.encode(RARE), BITS, strict=True)))
    b = scored(folder, "smol", smol, {smol.encode(" Schiff")[0]: 5})
    return pages.written(folder / "out"), a, b


def test_the_costliest_passage_gives_a_character_all_its_tokens_bits(page, models):
    page.open(models[0], view="details")
    pieces = page.each(
        "#documents .passage", "[...one.querySelectorAll('.heat')].map((s) => s.title)"
    )
    (passage,) = (own for own in pieces if f"{RARE}: 23.9 bits" in own)
    assert len(passage) < len(FILLER) / 10
    (text,) = (text for text in page.each(".passage .text") if RARE in text)
    assert ("\u202e" in text, "\ufffd" in text) == (False, False)
    assert page.each(".scale")[0].split("\n") == ["0 bits", "24 or more"]
    page.tab_to(".text")
    page.press("ArrowRight", "ArrowRight")
    assert page.each(".passage .readout")[0] == pieces[0][1]


def test_controls_and_whitespace_are_made_visible(page, tmp_path):
    texts = {"\u202eid": "a\n\n\u202eexit\t  b"}
    scored(tmp_path, "m", AutoTokenizer.from_pretrained(GPT2), {}, texts)
    page.open(pages.written(tmp_path / "out"), view="details")
    assert page.text(".passage .text") == "a↵\n↵\n\\u202eexit⇥␣ b"
    assert "\u202e" not in page.text("main")


def test_marks_show_their_cost_and_a_right_to_left_piece_leaves_its_readout_in_order(
    page, tmp_path
):
    letters = ["कि", "स्ते", "e\u0301", "لا", "ש"]
    text = "".join(letters) + "\n\u0301\u200b"
    scored(tmp_path, "m", tiny.byte_tokenizer("eos"), dict.fromkeys(range(256), 4), {"d": text})
    page.open(pages.written(tmp_path / "out"), view="details")
    titles = [title.replace("\u200e", "") for title in page.each(".text .heat", "one.title")]
    assert titles[:5] == [f"{one}: {4 * len(one.encode())}.0 bits" for one in letters]
    assert titles[5:] == ["↵: 4.0 bits", "◌\u0301: 8.0 bits", "\\u200b: 12.0 bits"]
    assert min(page.each(".text .heat", "one.getBoundingClientRect().width")) > 3
    assert least_contrast(page)[0] >= 4.5

    page.tab_to(".text")
    page.press(*["ArrowRight"] * 5)
    lefts = """[0, one.innerText.indexOf("8"), one.innerText.indexOf("b")].map((at) => {
        const range = new Range();
        range.setStart(one.firstChild, at);
        range.setEnd(one.firstChild, at + 1);
        return range.getBoundingClientRect().left;
    })"""
    ((piece, figure, unit),) = page.each(".passage .readout", lefts)
    assert piece < figure < unit


def test_a_gain_is_shown_on_the_same_bytes_for_both_tokenizers(page, models):
    file, a, b = models
    late, plain = gains(
        Result.from_row(a), Result.from_row(b), 1, 100, open_store(str(file.parent))
    )
    assert "".join(piece.text for piece in late.pieces) in TEXTS["late"]
    assert "".join(piece.text for piece in plain.pieces) == TEXTS["plain"]
    (rare,), (word,) = ([one for one in own.pieces if any(one.bits)] for own in (late, plain))
    assert (rare.text, rare.bits) == (RARE, pytest.approx((sum(BITS), 0)))
    assert (" Schiff".startswith(word.text), word.bits) == (True, pytest.approx((0, 5)))

    assert f"⟦{RARE}⟧" in pages.said(file.parent, "compare", "gpt2", "smol")
    page.open(file, view="compare", a=a["evaluation_id"], b=b["evaluation_id"])
    titles = page.each(".passage .heat", "one.title")
    (title,) = (title for title in titles if title.startswith(RARE))
    assert set(title[3:].split(", ")) == {"23.9 bits for gpt2", "0.0 bits for smol"}
    # Its colour is that of the end of the scale which names the model that gains.
    is_cool = page.each(".passage .heat", "one.matches('.cool')")[titles.index(title)]
    assert page.each(".scale span")[0 if is_cool else 1].startswith("smol saves")
    assert least_contrast(page)[0] >= 4.5


def test_texts_line_up_where_each_tokenizer_leaves_a_different_first_token_unscored(tmp_path):
    texts = {"d": "abcd" * 600}
    costly = {ord("d"): 1}
    a = scored(tmp_path, "a", tiny.byte_tokenizer("none"), costly, texts, "sliding")
    b = scored(tmp_path, "b", tiny.byte_tokenizer("none", [("a", "b")]), {256: 3}, texts, "sliding")
    (passage,) = gains(
        Result.from_row(a), Result.from_row(b), 1, 10**4, open_store(str(tmp_path / "out"))
    )
    bits = {(text, *np.round(own, 4).tolist()) for text, own in passage.pieces}
    assert bits == {("ab", 0, 3), ("c", 0, 0), ("d", 1, 0)}


def test_bytes_that_a_tokenizer_falls_back_on_are_joined_too(tmp_path):
    tokenizer = tiny.byte_fallback_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(
        [decoders.ByteFallback(), decoders.Fuse()]
    )
    row = scored(tmp_path, "m", tokenizer, dict.fromkeys(range(1000), 1), {"d": f"a {RARE}語"})
    (passage,) = costliest(Result.from_row(row), [0], 100, open_store(str(tmp_path / "out")))
    assert passage.pieces[-2:] == [(text, pytest.approx((3,))) for text in (RARE, "語")]


def test_one_query_says_which_tokens_cost_most(models):
    out = models[0].parent
    sql = (
        "SELECT token, round(sum(nll) / ln(2), 1) AS bits FROM token_texts WHERE model = 'gpt2' "
        "GROUP BY token ORDER BY bits DESC LIMIT 3"
    )
    assert pages.said(out, "query", sql).split()[4:] == [
        r"\xb1",
        "8.9",
        r"\xe9",
        "8.1",
        r"\xac",
        "6.9",
    ]
    tokens = ray_eval.open(out).token_texts.filter(model="smol", document=0).collect()
    assert "".join(tokens["text"]).startswith(FILLER)
    assert {"␣lights", "↵"} <= set(tokens["token"])
    assert len(ray_eval.open(out).token_texts.collect()) == sum(r["tokens"] for r in models[1:])


@pytest.mark.long
def test_a_store_in_a_bucket_gets_the_same_page(page, models, tmp_path):
    file, a, b = models
    (server := s3.Server(tmp_path)).start()
    try:
        stored = (path for path in file.parent.rglob("*") if path.is_file() and path != file)
        for path in stored:
            with server.files.open_output_stream(f"bucket/{path.relative_to(file.parent)}") as copy:
                copy.write(path.read_bytes())
        with environment(server.environment):
            assert pages.said("s3://bucket", "report") == "Wrote s3://bucket/report.html"
        fetched = server.files.open_input_stream("bucket/report.html").read()
    finally:
        server.stop()
    assert s3.SECRET.encode() not in fetched
    (tmp_path / "report.html").write_bytes(fetched)
    for view in "summary", "models", "compare", "details":
        texts = []
        for one in file, tmp_path / "report.html":
            page.open(one, view=view, a=a["evaluation_id"], b=b["evaluation_id"])
            texts.append(page.text("main").replace(str(file.parent), "s3://bucket"))
        assert texts[0] == texts[1]
    assert RARE in texts[1]
