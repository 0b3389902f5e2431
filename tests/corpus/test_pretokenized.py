"""Corpora of token ids give what their text gives."""

import gzip
import itertools
import json
import pickle
import tracemalloc

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import ray_eval
from ray_eval import Corpus, InputError
from ray_eval.corpus import limits, pieces, selection, token_files, token_layouts
from ray_eval.corpus.listing import find_corpus
from ray_eval.spec.windows import RULES
from tests.support import reference, tiny
from tests.support import token_files as write
from tests.support.corpora import batches_of, letters, write_jsonl
from tests.support.runs import converted

TEXTS = ["né 𝄞 語\n", *(letters(length).strip() for length in (3, 15, 16, 40, 70, 9, 33, 21))]
IDS = [list(text.encode()) for text in TEXTS]
EOS, BOS = 256, 257
AFTER = [token for ids in IDS for token in (*ids, EOS)]
BEFORE = [token for ids in IDS for token in (EOS, *ids)]
MEASURES = ["documents", "tokens", "bytes", "chars", "words", "nll", "bpb", "bpb_low", "ppl_high"]


def scored(folder, model, corpora, protocol="sliding", **job):
    protocols = {"name": protocol, "context": 16}
    job |= {"engine": "torch", "executor": "local", "threads": 1, "out": folder / "out"}
    return ray_eval.run({"models": model, "corpora": corpora, "protocols": protocols} | job)


def read(source, tokenizer=None, protocol="sliding", **keys):
    tokenizer = converted(tokenizer or tiny.byte_tokenizer("eos"))
    files = find_corpus(Corpus(source=source, **keys))
    files = files.read_with(tokenizer, RULES[protocol].reading)
    return [one for batch in batches_of(files) for one in selection.selected(batch, files.given)]


def parquet(path, **columns):
    pl.DataFrame(columns).write_parquet(path)
    return path


def every_layout(folder):
    width = max(map(len, IDS)) + 1
    padded = [ids + [EOS] * (width - len(ids)) for ids in IDS]
    masks = [[0] * (width - len(ids)) + [1] * len(ids) for ids in IDS]
    on_the_left = [[7] * (width - len(ids)) + ids for ids in IDS]
    return [
        {"source": write.bare(folder / "nanogpt.bin", AFTER), "token_dtype": "uint16"},
        {"source": write.bare(folder / "olmo.npy", AFTER, "<u4"), "token_dtype": "uint32"},
        write.llm_c(folder / "llm-c.bin", BEFORE),
        write.llm_c(folder / "llm-c-wide.bin", BEFORE, "<u4"),
        write.megatron(folder / "eod.bin", [[*ids, EOS] for ids in IDS]),
        write.megatron(folder / "by-index.bin", IDS, "<i4", has_modes=True).with_suffix(".idx"),
        write.megatron(folder / "by-prefix.bin", IDS, "<i8").with_suffix(""),
        write.numpy(folder / "stream.npy", AFTER, ">i4"),
        write.numpy(folder / "column.npy", [[token] for token in AFTER]),
        write.numpy(folder / "rows.npy", padded),
        write.litgpt(folder / "litgpt.bin", BEFORE, filler=EOS),
        {"source": write.litdata(folder / "chunk-0-0.bin", IDS), "token_dtype": "int32"},
        {"source": write.bare(folder / "datatrove.ds", AFTER), "token_dtype": "uint16"},
        parquet(folder / "masked.parquet", input_ids=on_the_left, attention_mask=masks),
        write_jsonl(folder / "rows.jsonl", [{"input_ids": ids} for ids in IDS]),
        {
            "source": write_jsonl(folder / "t.jsonl", [{"t": ids} for ids in IDS]),
            "tokens_field": "t",
        },
        {"source": IDS, "name": "lists"},
        {"source": torch.tensor(padded), "name": "tensor"},
        {"source": [{"input_ids": np.array(ids)} for ids in IDS], "name": "records"},
    ]


@pytest.mark.parametrize("protocol", ["sliding", "packed"])
def test_every_layout_gives_the_figures_of_its_text(gpt2, tmp_path, protocol):
    corpora = [write_jsonl(tmp_path / "text.jsonl", TEXTS), *every_layout(tmp_path)]
    results = scored(tmp_path, gpt2, corpora, protocol)
    assert len(results) == len(corpora)
    assert len(results.select(*MEASURES, "documents_skipped").unique()) == 1
    assert results["nll"][1] == pytest.approx(sum(reference.evaluate(gpt2, protocol, TEXTS, 16)))
    assert results["bytes"][1] == len("".join(TEXTS).encode())


def test_a_bos_is_not_doubled_and_ids_are_not_tokenized_again(tmp_path):
    tokenizer = tiny.byte_tokenizer("adds-bos", [("a", "b")])
    model = tiny.save(tmp_path / "model", "llama", tokenizer, vocab_size=259)
    bos, eos, ids = tokenizer.bos_token_id, tokenizer.eos_token_id, list(b"abab")
    assert len(tokenizer("abab", add_special_tokens=False).input_ids) == 2
    results = scored(tmp_path, model, write.numpy(tmp_path / "a.npy", [bos, *ids, eos] * 2))
    losses = reference.losses(AutoModelForCausalLM.from_pretrained(model), [([bos, *ids], 4)] * 2)
    assert results.select("documents", "tokens", "bytes").row(0) == (2, 8, 8)
    assert results["nll"][0] == pytest.approx(sum(losses))


def test_a_protocol_that_joins_takes_the_stream_as_it_lies(gpt2, llama, tmp_path):
    """Which is how nanoGPT and llm.c cut their validation sets."""
    for model, stream in (gpt2, BEFORE), (llama, [t for ids in IDS for t in (BOS, *ids, EOS)]):
        (row,) = scored(tmp_path, model, write.numpy(tmp_path / "a.npy", stream), "gptq").to_dicts()
        windows = reference.cut("gptq", stream, 16, None)
        losses = reference.losses(AutoModelForCausalLM.from_pretrained(model), windows)
        assert row["nll"] == pytest.approx(sum(losses))
        assert row["bytes"] == sum(token < 256 for window, _ in windows for token in window[1:])


def test_labels_give_the_loss_that_transformers_gives(llama, tmp_path):
    rows = [[BOS, *b"ab? ", *"é!".encode(), EOS], [BOS, *b"cd", EOS, EOS], [BOS, *b"unscored"]]
    labels = [[-100] * 5 + rows[0][5:], [*rows[1][:4], -100], [-100] * 9]
    source = parquet(tmp_path / "sft.parquet", input_ids=rows, labels=labels)
    (row,) = scored(tmp_path, llama, source).to_dicts()
    model = AutoModelForCausalLM.from_pretrained(llama)
    means = [
        model(torch.tensor([a]), labels=torch.tensor([b])).loss
        for a, b in zip(rows, labels, strict=True)
    ]
    assert [row[n] for n in ("tokens", "bytes", "chars", "documents_skipped")] == [7, 5, 4, 1]
    assert row["nll"] == pytest.approx((4 * means[0] + 3 * means[1]).item())
    with pytest.raises(InputError, match=r"sft.parquet, row 1: its labels leave out some ids"):
        scored(tmp_path, llama, source, "packed")


def test_samples_domains_and_baselines_are_those_of_the_text(gpt2, tmp_path):
    for name, some in ("a", slice(5)), ("b", slice(5, None)):
        (tmp_path / "ids").mkdir(exist_ok=True)
        (tmp_path / "text").mkdir(exist_ok=True)
        write.megatron(tmp_path / "ids" / f"{name}.bin", IDS[some])
        write_jsonl(tmp_path / "text" / f"{name}.jsonl", TEXTS[some])
    keys = {"domain_from": "file", "sample_per_domain": 3, "min_chars": 4}
    corpora = [{"source": tmp_path / kind} | keys for kind in ("text", "ids")]
    ids = scored(tmp_path, gpt2, corpora, baselines=True)["evaluation_id"]
    for table in "domains", "documents", "baselines":
        rows = getattr(ray_eval.open(tmp_path / "out"), table).collect()
        of_text, of_ids = (rows.filter(evaluation_id=one).drop("evaluation_id") for one in ids)
        assert len(of_text) > 1
        assert of_text.equals(of_ids)


def llama_2_like():
    tokenizer = tiny.byte_fallback_tokenizer()
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    return tokenizer


@pytest.mark.parametrize("make", [tiny.byte_fallback_tokenizer, llama_2_like])
def test_an_added_space_is_not_counted_and_a_part_of_a_character_is_one_byte(tmp_path, make):
    tokenizer, texts = make(), ["the cat  sat", "語 on é", "x"]
    rows = parquet(tmp_path / "rows.parquet", input_ids=tokenizer(texts).input_ids)
    documents = read(rows, tokenizer)
    expected = converted(tokenizer).encode(texts, parse_special_tokens=False)
    assert [one.text for one in documents] == texts
    assert [one.tokens.bytes.sum() for one in documents] == [len(t.encode()) for t in texts]
    assert (
        np.concatenate([one.tokens.chars for one in documents]).tolist() == expected.chars.tolist()
    )


def test_a_real_tokenizer_decodes_thirteen_scripts(reference_corpora, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    lines = (reference_corpora / "udhr-13-scripts.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    stream = [t for ids in tokenizer(texts).input_ids for t in (*ids, tokenizer.eos_token_id)]
    documents = read(write.bare(tmp_path / "val.bin", stream), tokenizer, token_dtype="uint16")
    assert [one.text for one in documents] == texts
    assert [one.tokens.bytes.sum() for one in documents] == [len(t.encode()) for t in texts]
    assert [one.tokens.chars.sum() for one in documents] == list(map(len, texts))


def test_ids_that_do_not_tell_their_text_get_no_measure_by_the_byte(tmp_path):
    words = {word: n for n, word in enumerate(["a", "cat", "sat", ",", "[UNK]"])}
    backend = Tokenizer(models.WordPiece(words))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    model = tiny.save(tmp_path / "m", "gpt2", PreTrainedTokenizerFast(tokenizer_object=backend))
    (row,) = scored(tmp_path, model, {"source": [[0, 1, 3, 2]]}).to_dicts()
    assert (row["tokens"], row["bpb"]) == (3, None)


def test_megatrons_own_files(reference_corpora):
    vocabulary = {f"w{n}": n for n in range(250_680)}
    backend = Tokenizer(models.WordLevel(vocabulary, "w0"))
    source = next((reference_corpora / "megatron").glob("*.bin"))
    documents = read(source, PreTrainedTokenizerFast(tokenizer_object=backend))
    assert len(documents) == 100
    ids = np.concatenate([one.tokens.ids for one in documents])
    assert ids.tolist() == np.fromfile(source, "<i4").tolist()
    with pytest.raises(InputError, match=r"document.bin: token 0 has the id .* tokenizer's 257"):
        read(source)


@pytest.mark.parametrize(("piece", "block"), [(7, 3), (50, 4), (64, 1000)])
def test_pieces_and_blocks_do_not_change_the_documents(tmp_path, monkeypatch, piece, block):
    monkeypatch.setattr(pieces, "PIECE_BYTES", piece)
    for module in token_files, token_layouts:
        monkeypatch.setattr(module, "BLOCK", block)
    runs = write.numpy(tmp_path / "runs.npy", [EOS] * 9 + [t for i in IDS for t in (*i, EOS, EOS)])
    for given in [runs, *every_layout(tmp_path)[:13]]:
        keys = given if isinstance(given, dict) else {"source": given}
        assert [one.text for one in read(**keys)] == TEXTS


def test_a_large_file_is_not_loaded(tmp_path):
    source = write.bare(tmp_path / "train.bin", AFTER)
    with source.open("ab") as file:
        file.truncate(2**28)
    files = find_corpus(Corpus(source=source, token_dtype="uint16", max_documents=3))
    files = files.read_with(converted(tiny.byte_tokenizer("eos")), RULES["sliding"].reading)
    tracemalloc.start()
    batch = selection.Batch([pieces.Piece.whole(files.files[0])])
    assert [one.text for one in selection.selected(batch, files.given)] == TEXTS[:3]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def cut_short(path, by=2):
    path.write_bytes(path.read_bytes()[:-by])
    return path


def changed(path, at, content):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(content)
    return path


def saved(path, content):
    path.write_bytes(content)
    return path


def beside(path, suffix):
    path.with_name(path.name + suffix).write_bytes(bytes(8))
    return path


def by_torch(path):
    torch.save(torch.tensor(AFTER), path)
    return path


ARRAY = np.array(AFTER, "<u2")
RAW = ARRAY.tobytes()
U16, U32 = {"token_dtype": "uint16"}, {"token_dtype": "uint32"}
FAULTS = {
    "does not say how wide.*token_dtype": lambda p: (write.bare(p, AFTER), {}),
    "every second id is 0 at most": lambda p: (write.bare(p, AFTER, "<u4"), U16),
    "every second id is 3 at most": lambda p: (write.bare(p, range(200_000, 200_099), "<u4"), U16),
    "token 0 has the id 6,422,625.*--token-dtype": lambda p: (write.bare(p, list(b"ab")), U32),
    "not a multiple of uint16": lambda p: (cut_short(write.bare(p, AFTER), 1), U16),
    "token 3 has the id 257": lambda p: (write.llm_c(p, [1, EOS, 2, 257]), {}),
    "token 1 has the id -1": lambda p: (write.megatron(p, [[1, -1]], "<i4"), {}),
    "truncated: it has 1,028 bytes, and its header says 1,030": lambda p: (
        cut_short(write.llm_c(p, [1, 2, 3])),
        {},
    ),
    "unknown version 2": lambda p: (changed(write.llm_c(p, AFTER), 4, b"\2"), {}),
    "its header says uint16, not uint32": lambda p: (write.llm_c(p, AFTER), U32),
    "truncated.*its index says": lambda p: (cut_short(write.megatron(p, IDS)), {}),
    "idx is truncated": lambda p: (cut_short(write.megatron(p, IDS).with_suffix(".idx"), 8), {}),
    "idx is not Megatron's": lambda p: (
        changed(write.megatron(p, IDS).with_suffix(".idx"), 0, b"T"),
        {},
    ),
    "damaged at document 0": lambda p: (
        changed(write.megatron(p, IDS).with_suffix(".idx"), 34, b"\1"),
        {},
    ),
    "truncated.*its header says": lambda p: (
        cut_short(write.numpy(p.with_suffix(".npy"), AFTER)),
        {},
    ),
    "holds float32": lambda p: (write.numpy(p.with_suffix(".npy"), AFTER, "<f4"), {}),
    "Unpack it": lambda p: (write.bare(p.with_suffix(".bin.gz"), AFTER), U16),
    "not named as a file of token ids": lambda p: (write.bare(p.with_suffix(".dat"), AFTER), U16),
    "have no fields": lambda p: (write.llm_c(p, AFTER), {"domain_field": "source"}),
    "LitGPT's header": lambda p: (changed(write.litgpt(p, AFTER, EOS), 7, b"\2"), U16),
    "truncated: it has 34 bytes": lambda p: (cut_short(write.litgpt(p, [1], EOS)), U16),
    "LitGPT's are int32": lambda p: (write.litdata(p, IDS), {}),
    "read as uint16, every second": lambda p: (write.litdata(p, IDS), U16),
    "truncated chunk of litdata": lambda p: (cut_short(write.litdata(p, IDS), 4), U32),
    "litdata that holds records": lambda p: (write.items(p, [b"\2\0\0\0a\0"]), U16),
    "compressed chunk of litdata": lambda p: (write.items(p, [b"\x28\xb5\x2f\xfd"]), U16),
    "MDS": lambda p: (write.items(p, [RAW], config=b'{"column_encodings": []}'), U16),
    "like llm.c's, of the unknown kind 20240522": lambda p: (
        changed(write.llm_c(p, AFTER), 0, (20240522).to_bytes(4, "little")),
        U16,
    ),
    "its own length": lambda p: (saved(p, len(AFTER).to_bytes(8, "little") + RAW), U16),
    "torch.save": lambda p: (by_torch(p), U16),
    "pickle": lambda p: (saved(p, pickle.dumps(AFTER)), U16),
    "safetensors": lambda p: (saved(p, safetensors.numpy.save({"ids": ARRAY})), U16),
    "Parquet": lambda p: (parquet(p, input_ids=IDS), U16),
    "it is compressed": lambda p: (saved(p, gzip.compress(RAW)), U16),
    "val.ds.loss says": lambda p: (beside(write.bare(p.with_suffix(".ds"), AFTER), ".loss"), U16),
    "val.ds.index says": lambda p: (beside(write.bare(p.with_suffix(".ds"), [97]), ".index"), U16),
    "from token 0 on has over 200 ids": lambda p: (write.llm_c(p, [1] * 201), {}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, monkeypatch, message):
    monkeypatch.setattr(limits, "RECORD_IDS", 200)
    source, keys = FAULTS[message](tmp_path / "val.bin")
    with pytest.raises(InputError, match=rf"val\..*{message}"):
        read(source, **keys)


@pytest.mark.parametrize("ids", [[1, 12, 97, 98], [40, *[97] * 40]])
def test_ids_that_happen_to_look_like_a_header_are_read(tmp_path, ids):
    (document,) = read(write.bare(tmp_path / "val.bin", ids, "<u4"), **U32)
    assert document.tokens.ids.tolist() == ids


def test_a_width_that_cannot_hold_the_vocabulary_is_refused(tmp_path):
    source = write.bare(tmp_path / "val.bin", range(300, 340))
    with pytest.raises(InputError, match="has the id 256, which uint8 cannot hold"):
        read(source, tiny.byte_tokenizer("eos", [("a", "b")]), token_dtype="uint8")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not shifted"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 ids, and labels has 1"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "padding between"),
        ({"input_ids": [1, 2.5]}, "not a list of whole numbers"),
        ({"input_ids": [1, 2**70]}, "not a list of whole numbers"),
        ({"input_ids": [1, 999]}, "token 1 has the id 999"),
    ],
)
def test_a_wrong_row_is_named_or_skipped(tmp_path, record, message):
    source = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [97]}, record])
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        read(source)
    assert [one.skip for one in read(source, skip_broken=True)] == [None, "broken"]


def test_an_id_past_the_models_vocabulary_is_refused(tmp_path):
    model = tiny.save(tmp_path / "model", "gpt2", tiny.byte_tokenizer("none"), vocab_size=100)
    with pytest.raises(InputError, match=r"knows 100 tokens, but .*val.bin has the id 200"):
        scored(tmp_path, model, write.llm_c(tmp_path / "val.bin", [1, 200]))


def test_another_tokenizers_ids_get_a_warning(tmp_path, capsys):
    merged = tiny.byte_tokenizer("eos", [("a", "b"), ("c", "d")])
    model, text = tiny.save(tmp_path / "model", "gpt2", merged, vocab_size=259), letters(500)
    for ids, is_warned in (merged(text).input_ids, False), (list(text.encode()), True):
        scored(tmp_path, model, {"source": [ids]})
        assert ("seems to hold another tokenizer's ids" in capsys.readouterr().err) == is_warned


def test_another_index_is_another_corpus_and_text_goes_before_ids(tmp_path):
    ids, source = list(itertools.chain(*IDS)), tmp_path / "val.bin"
    whole = find_corpus(Corpus(source=write.megatron(source, [ids])))
    write.megatron(source, IDS)
    assert whole.has_changed()
    both = write_jsonl(tmp_path / "both.jsonl", [{"text": "a", "input_ids": [98]}])
    assert [one.text for one in read(both)] == ["a"]
    with pytest.raises(InputError, match=r"val\.bin holds token ids"):
        ray_eval.overlap(both, source, out=tmp_path / "out")
