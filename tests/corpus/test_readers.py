"""The same text gives the same documents however it is saved. What is broken is named."""

import bz2
import csv
import gzip
import io
import json
import lzma

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ray_eval import InputError
from ray_eval.corpus import limits, pieces, text_files
from tests.support.corpora import letters, read, texts_of, write_jsonl

DOCUMENTS = [
    (' one\u2028\x0c,;\t"two"\r\n\n', "1", "a"),
    ("", "2", "b"),
    ("e\u0301 é 𝄞 [1] ", "3", None),
]
BOM = b"\xef\xbb\xbf"


def saved(suffix, rows=DOCUMENTS, names=("text", "id", "set"), end="\n", blank=""):
    """`end` goes after each record, and `blank` between them."""
    records = [dict(zip(names, (row[0] or None, *row[1:]), strict=True)) for row in rows]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    if suffix == "jsonl":
        return blank.join(["", *(line + end for line in lines)]).encode()
    if suffix == "json":
        return f"{blank}[{end}{f',{end}{blank}'.join(lines)}{end}]{end}".encode()
    if suffix in ("csv", "tsv", "semicolon.csv"):
        out, delimiter = io.StringIO(), {"csv": ",", "tsv": "\t"}.get(suffix, ";")
        for row in names, *rows:
            csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(row)
            out.write(blank + line.getvalue().removesuffix("\r\n") + end)
        return out.getvalue().encode()
    frame = pl.DataFrame(records)
    write = {"parquet": frame.write_parquet, "arrow": frame.write_ipc_stream}
    write.get(suffix, frame.write_ipc)(buffer := io.BytesIO())
    return buffer.getvalue()


def brief(value):
    return value[:30] if isinstance(value, str) else ""


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def documents_in(folder, name, content, **keys):
    (folder / name).write_bytes(content)
    return [document[:3] for document in read(folder / name, **keys)]


TEXTUAL = ["jsonl", "json", "csv", "tsv", "semicolon.csv"]
EVERY = [*TEXTUAL, "parquet", "arrow", "feather"]
PACKINGS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": zstd,
    # Several members or frames, as `cat` and parallel compressors leave them.
    ".GZ": lambda raw: gzip.compress(raw[:9]) + gzip.compress(raw[9:]),
    ".zstd": lambda raw: zstd(raw[:9]) + zstd(raw[9:]),
}


@pytest.mark.parametrize("suffix", EVERY)
def test_every_format_and_compression(tmp_path, suffix):
    for packing, pack in PACKINGS.items():
        name, content = f"é [1].{suffix}{packing}", pack(saved(suffix))
        assert documents_in(tmp_path, name, content, domain_field="set") == DOCUMENTS
    content = saved(suffix, names=(" Text ", "ID", "Set"))
    assert documents_in(tmp_path, f"c.{suffix}", content, domain_field="set") == DOCUMENTS


@pytest.mark.parametrize("suffix", TEXTUAL)
def test_files_as_people_save_them(tmp_path, suffix):
    forms = [
        (BOM + saved(suffix), "utf-8"),
        (saved(suffix, end="\r\n"), "utf-8"),
        (saved(suffix, end="\r"), "utf-8"),
        (saved(suffix, blank="\n \r\n"), "utf-8"),
        (saved(suffix).removesuffix(b"\n"), "utf-8"),
        (saved(suffix).decode().encode("utf-16"), "utf-16"),
        (saved(suffix).decode().encode("gb18030"), "gb18030"),
    ]
    for content, encoding in forms:
        keys = {"domain_field": "set", "encoding": encoding}
        assert documents_in(tmp_path, f"c.{suffix}", content, **keys) == DOCUMENTS


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4))
@example(["\t\n"])
def test_text_inside_a_record_is_never_altered(tmp_path_factory, texts):
    folder, rows = tmp_path_factory.getbasetemp(), [(text, "0") for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_READ_AHEAD_CHARS", 3)
        for suffix in TEXTUAL:
            content = saved(suffix, rows, ("text", "id"))
            keys = {"format": "tsv"} if suffix == "tsv" else {}  # or its quotes may be ambiguous
            found = documents_in(folder, f"any.{suffix}", content, **keys)
            assert [text for text, _, _ in found] == texts


@pytest.mark.parametrize(
    ("name", "content", "keys", "texts"),
    [
        ("c.raw", BOM + "é\r\nb\rc\u2028\n".encode(), {}, ["é\nb\nc\u2028\n"]),
        ("c.txt", b"a\r\nb\r\n", {"keep_line_ends": True}, ["a\r\nb\r\n"]),
        ("c.txt", b"\xe9", {"encoding": "cp1252"}, ["é"]),
        ("c.txt.gz", gzip.compress(b"a\n"), {}, ["a\n"]),
        ("c.txt", " a\u2028b \r\n \n\nc".encode(), {"document_per": "line"}, [" a\u2028b ", "c"]),
        ("c.txt", b"\na\r\n b\r\n \r\n\r\nc\n", {"document_per": "paragraph"}, ["a\n b", "c"]),
        ("c.txt", b'{"text": "a"}', {"format": "text"}, ['{"text": "a"}']),
        ("part-0", b'{"text": "a"}', {"format": "json"}, ["a"]),
        ("c.json", b'["a", null, " b"]', {}, ["a", "", " b"]),
        ("c.json", b'{"text": "a", "n": 1}\n{"text": "b", "n": [{}]}', {}, ["a", "b"]),
        ("c.json", b'[{"text": "a", "score": NaN}]', {}, ["a"]),
        ("c.jsonl", (BOM + b'{"text": "a"}\n') * 2, {}, ["a", "a"]),
        ("c.jsonl", b'{"a": {"b": "c"}}\n{"a": null}', {"text_field": "a.b"}, ["c", ""]),
        ("c.csv", b'text\nNA\n""\n007\n', {}, ["NA", "", "007"]),
        ("c.csv", b"text\n" + b"a" * 200_000, {}, ["a" * 200_000]),
        ("c.tsv", b'text\n"No," she said', {"format": "raw-tsv"}, ['"No," she said']),
        ("c.parquet.gzip", saved("parquet", [("a", "", "")]), {}, ["a"]),
    ],
    ids=brief,
)
def test_what_a_file_holds(tmp_path, name, content, keys, texts):
    (tmp_path / name).write_bytes(content)
    assert texts_of(tmp_path / name, **keys) == texts


@pytest.mark.parametrize("piece_bytes", [1, 7, 26, 27, 28, 200])
def test_pieces_hold_each_record_once(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(pieces, "PIECE_BYTES", piece_bytes)
    texts = [letters(length).replace("\n", "é") + "." for length in range(20)]
    pl.DataFrame({"text": texts}).write_parquet(tmp_path / "c.parquet", row_group_size=4)
    (tmp_path / "c.json").write_text(json.dumps(texts, indent=1))
    write_jsonl(tmp_path / "c.jsonl", texts)
    for suffix in "parquet", "json", "jsonl":
        assert texts_of(tmp_path / f"c.{suffix}") == texts
    (tmp_path / "c.txt").write_bytes(BOM + "\r\n".join(texts).encode())
    assert texts_of(tmp_path / "c.txt", document_per="line") == texts


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not a line of JSON"),
        (b'["a"]', "this is a list, not a record"),
        (b'{"txt": "a", "b": 1}', "no field 'text'. Did you mean 'txt'? Choose from: b, txt"),
        (b'{"Text": "a", "TEXT": "b"}', "may be 'Text' or 'TEXT'"),
        (b'{"text": 3}', "holds a number, not text"),
        (b'{"text": ["a"]}', "holds a list, not text"),
        (b'{"text": "\xe9"}', "not text in UTF-8. Name the file's encoding"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "a", "b": ' + b"[" * 100 + b"]" * 100 + b"}", "100 levels deep at most"),
        (b"[" * 100_000, "100 levels deep at most"),
    ],
    ids=brief,
)
def test_a_bad_line_is_named_or_skipped(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 20)
    (file := tmp_path / "c.jsonl").write_bytes(b'{"text": "a"}\n\n' * 3 + line + b'\n{"text": "z"}')
    with pytest.raises(InputError, match=r"c\.jsonl, line 7: ") as refusal:
        read(file)
    assert message in str(refusal.value)
    assert [d.skip or d.text for d in read(file, skip_broken=True)] == [*"aaa", "broken", "z"]


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
MANY = saved("jsonl", [(letters(300, n), "", "") for n in range(50)])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", b"", " is empty"),
        ("c.txt", b"a\n\xff", ", line 2: this is not text in UTF-8"),
        ("c.txt", "abc".encode("utf-16-le"), ", line 1: this is not text in UTF-8"),
        ("c.csv", "text\na".encode("utf-16"), ", line 1: .* Give --encoding utf-16"),
        ("c.txt", MANY, ", line 1: this looks like JSON"),
        ("c.jsonl", gzip.compress(MANY), ": it is compressed with gzip"),
        ("c.jsonl.gz", MANY, ": it is not gzip"),
        ("c.jsonl.gz", gzip.compress(MANY)[:-20], ": it is truncated"),
        ("c.jsonl.gz", gzip.compress(MANY)[:-4], ": it is truncated"),
        ("c.jsonl.zst", zstd(MANY)[:-20], ": it is truncated"),
        ("c.tar.gz", gzip.compress(MANY), ": .tar files are not read"),
        *((f"c.{s}", LFS, ": this is a Git LFS pointer") for s in ("txt", "json.gz", "pq")),
        ("c.json", b'[\n"a",\n"b"', ", line 3: the array is truncated"),
        ("c.json", b'[\n"a",\n{"text":\n"b', ", line 4: the array is broken or truncated"),
        ("c.json", b'[\n"a"\n"b"]', ", line 3: a comma is missing"),
        ("c.json", b'["a"]\n["b"]', ", line 2: more follows"),
        ("c.json", b'[\n"a",\n"\\ud83d b"]', ", line 3: .* is half of a character"),
        ("c.json", '["a"]'.encode("utf-16"), ", line 1: .* Give --encoding utf-16"),
        ("c.json", b'[\n"a",\n1234]', ", line 3: this is a number"),
        ("c.json", b'{\n "data": []\n}', ", line 1: .* or one array of records"),
        ("c.csv", b"Our survey\nid,text\n1,a", ", line 1: .* remove any title"),
        ("c.csv", b"id;body\n1;a", ", line 1: there is no field 'text'. Choose from: body, id"),
        ("c.csv", b"text,text\na,b", ": 2 columns are named 'text'"),
        ("c.csv", b'id,text\n1,"a\nb"\n2,c,d', ", line 4: this has 3 field"),
        ("c.csv", b'id,text\n1,a\n2,"b\n3,c\n', ", line 3: the quoting is ambiguous"),
        ("c.csv", b"id,text\n1,a\n2,\xe9", ", line 3: this is not text in UTF-8"),
        ("c.csv", b'id, text\n1, "a"', ", line 2: there is a space before a quoted field"),
        ("c.tsv", b'id\ttext\n1\t"a\n2\tb\n3\tc"', ", line 2: .* lines that look like records"),
        ("c.jsonl.1", b'\n[{"body": "a"}]', ", line 1: this looks like JSON"),
        ("c.tsv", b'text\n"No," she said', ", line 2: .* --format raw-tsv"),
        ("c.parquet", saved("parquet")[:-9], ": it is truncated"),
        ("c.parquet", b"PAR1" + b"\xff" * 20 + saved("parquet")[24:], ": it is truncated or dam"),
        ("c.parquet", saved("parquet", names="abc"), ", row 1: .* Choose from: a, b, c"),
        ("c.arrow", saved("arrow")[:-8], ": it is not Arrow, or is truncated"),
    ],
    ids=brief,
)
def test_a_bad_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=name + message):
        documents_in(tmp_path, name, content)


def test_broken_rows_are_skipped_on_request(tmp_path):
    (tmp_path / "c.csv").write_bytes(b"id,text\n1,a,b\nid,text\n,\n3,\xe9\n4,e\n")
    found = read(tmp_path / "c.csv", skip_broken=True)
    assert [document.skip or document.text for document in found] == [*["broken"] * 3, "e"]


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("c.txt", b"a" * 101, {}),
        ("c.txt", b"a\n" * 51, {"document_per": "paragraph"}),
        ("c.jsonl", b'{"text": "%s"}' % (b"a" * 101), {}),
        ("c.json", b'["%s"]' % (b"a" * 101), {}),
        ("c.csv", b'text\n"' + b"a\n" * 51, {}),
        ("c.parquet", saved("parquet", [("é" * 51, "", "")]), {}),
    ],
    ids=brief,
)
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name, content, keys):
    monkeypatch.setattr(limits, "RECORD_BYTES", 100)
    with pytest.raises(InputError, match="MB at most"):
        documents_in(tmp_path, name, content, **keys)


@pytest.mark.parametrize("unit", [b"\n", b'{"text": "a"}\n'])
def test_a_small_archive_of_many_gigabytes_is_refused(tmp_path, unit):
    block = unit * (2**24 // len(unit))
    for name, pack in ("c.jsonl.gz", gzip.compress), ("c.jsonl.zst", zstd):
        with pytest.raises(InputError, match="unpacks to over 200 times its size"):
            documents_in(tmp_path, name, pack(block) * 1000)


def test_a_small_parquet_file_of_many_gigabytes_is_refused(tmp_path):
    texts = pa.DictionaryArray.from_arrays([0] * 100_000, ["a" * 10**6])
    pq.write_table(pa.table({"text": texts}), tmp_path / "c.parquet", store_schema=False)
    with pytest.raises(InputError, match="unpacks to over 200 times its size"):
        read(tmp_path / "c.parquet")


def test_only_the_nested_field_that_is_named_is_read(tmp_path):
    never = pa.array([2**31 - 1], pa.date32())  # beyond Python's dates
    meta = pa.StructArray.from_arrays([["a"], never], ["set", "when"])
    pq.write_table(pa.table({"text": ["x"], "meta": meta}), tmp_path / "c.parquet")
    assert read(tmp_path / "c.parquet", domain_field="meta.set")[0].domain == "a"


def test_the_first_whole_record_says_where_the_text_is_unless_the_job_does(tmp_path):
    file = write_jsonl(tmp_path / "c.jsonl", [{"note": 1}, {"prompt": "a", "completion": "b"}])
    assert texts_of(file, skip_broken=True) == ["b"]
    assert texts_of(file, skip_broken=True, text_field="text") == []


def test_stray_quotes_in_a_tsv_of_one_column_merge_no_rows(tmp_path):
    (file := tmp_path / "c.tsv").write_text('text\n"So it begins\nand goes on\nto the end"\nlast\n')
    with pytest.raises(InputError, match=r"line 2: the quoting is ambiguous.*raw-tsv"):
        read(file)
    assert (len(read(file, format="raw-tsv")), len(read(file, format="tsv"))) == (4, 2)


@pytest.mark.parametrize("header", ["kind,text,id", "kind, text, id", "id, kind, text"])
def test_a_space_after_each_comma_is_no_part_of_a_field(tmp_path, header):
    row = header.replace("kind", "b").replace("text", "a b").replace("id", "7")
    (file := tmp_path / "c.csv").write_text(f"{header}\n{row}\n")
    assert [one[:3] for one in read(file, domain_field="kind")] == [("a b", "7", "b")]


def test_domains_that_would_look_alike_are_one(tmp_path):
    kinds = "", None, " ", "b", " b"
    file = write_jsonl(tmp_path / "c.jsonl", [{"text": "a", "kind": kind} for kind in kinds])
    assert [one.domain for one in read(file, domain_field="kind")] == [None, None, None, "b", "b"]


@pytest.mark.parametrize(("suffix", "compress"), [("xz", lzma.compress), ("bz2", bz2.compress)])
def test_xz_and_bzip2(tmp_path, suffix, compress):
    content = compress(b'{"text": "one"}\n') + compress(b'{"text": "two"}\n')  # as `cat` leaves it
    (file := tmp_path / f"c.jsonl.{suffix}").write_bytes(content)
    assert texts_of(file) == ["one", "two"]
    file.write_bytes(content[:-9])
    with pytest.raises(InputError, match="truncated or damaged"):
        read(file)
    (file := tmp_path / "c.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=f"End its name with .{suffix}"):
        read(file)
