import polars as pl
import pytest

from ray_eval import Corpus, InputError
from ray_eval.corpus import listing, readers
from ray_eval.corpus.readers import Document
from tests.support.corpora import letters, write_jsonl

RECORDS = [
    {"id": 1, "text": " one\u2028\r\n", "meta": {"set": "a"}},
    {"id": 2, "text": None, "meta": {"set": "b"}},
    {"id": 3, "text": "drei é", "meta": None},
]
DOCUMENTS = [Document(" one\u2028\r\n", "1", "a"), Document("", "2", "b"), Document("drei é", "3")]


def read(source, **fields):
    files = listing.find_corpus(Corpus(source=source, **fields))
    pieces = [piece for batch in files.batches() for piece in batch]
    return [document for piece in pieces for document in readers.read_documents(piece, files.given)]


@pytest.mark.parametrize(
    "resave",
    [
        lambda raw: raw,
        lambda raw: b"\xef\xbb\xbf" + raw,
        lambda raw: raw.replace(b"\n", b"\r\n"),
        lambda raw: b"\n" + raw.replace(b"\n", b"\n \n"),
        lambda raw: raw.rstrip(),
    ],
)
def test_json_lines_as_people_save_them(tmp_path, resave):
    file = write_jsonl(tmp_path / "é [1].jsonl", RECORDS)
    file.write_bytes(resave(file.read_bytes()))
    assert read(file, domain_field="meta.set") == DOCUMENTS


def test_parquet(tmp_path):
    pl.DataFrame(RECORDS).write_parquet(tmp_path / "c.parquet")
    assert read(tmp_path / "c.parquet", domain_field="meta.set") == DOCUMENTS


def test_a_text_file_is_one_document_with_plain_line_ends(tmp_path):
    (tmp_path / "c.raw").write_bytes("\ufeffé\r\nb\n".encode())
    assert read(tmp_path / "c.raw") == [Document("é\nb\n")]


@pytest.mark.parametrize("piece_bytes", [1, 7, 26, 27, 28, 200])
def test_pieces_hold_each_record_once(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(listing, "PIECE_BYTES", piece_bytes)
    texts = [letters(length) for length in range(30)]
    pl.DataFrame({"text": texts}).write_parquet(tmp_path / "c.parquet", row_group_size=4)
    for file in write_jsonl(tmp_path / "c.jsonl", texts), tmp_path / "c.parquet":
        assert [document.text for document in read(file)] == texts


def test_folders_and_globs_are_read_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    for name in "b/2.jsonl", "c.jsonl", "a.jsonl", ".hidden.jsonl":
        write_jsonl(tmp_path / name, [name])
    (tmp_path / "_SUCCESS").touch()
    assert [d.text for d in read(tmp_path)] == ["a.jsonl", "b/2.jsonl", "c.jsonl"]
    (tmp_path / "README.md").write_text("about")
    assert [d.text for d in read(tmp_path / "*.jsonl")] == ["a.jsonl", "c.jsonl"]
    assert len(read(tmp_path / "**" / "*.jsonl")) == 3
    assert read(tmp_path / "*.md") == [Document("about", "README.md")]
    with pytest.raises(InputError, match=r"both records and plain text, such as README\.md"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not a line of JSON"),
        (b'["a"]', "this is a list, not a record"),
        (b'{"Text": "a"}', "no field 'text'. Did you mean 'Text'?"),
        (b'{"body": "a", "url": "b"}', "Choose from: body, url"),
        (b'{"text": 3}', "holds a number, not text"),
        (b'{"text": "\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b"[" * 100_000, "not a line of JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(listing, "PIECE_BYTES", 20)
    (tmp_path / "c.jsonl").write_bytes(b'{"text": "fine"}\n\n' * 3 + line)
    with pytest.raises(InputError, match=r"c\.jsonl, line 7: ") as refusal:
        read(tmp_path / "c.jsonl")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", b"", "is empty"),
        ("c.txt", b"a\n\xff", "line 2: this is not UTF-8"),
        ("c.txt", b"a" * 101, "MB at most"),
        ("c.jsonl", b'{"text": "%s"}' % (b"a" * 101), "line 1: a document may have"),
        ("c.csv", b"text\na", "csv files are not read"),
        ("c.parquet", b"PAR1 cut short", "not whole Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(readers, "MAX_DOCUMENT_BYTES", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_a_missing_column_lists_those_present(tmp_path):
    pl.DataFrame({"body": ["a"]}).write_parquet(tmp_path / "c.parquet")
    with pytest.raises(InputError, match=r"no field 'text'\. Choose from: body"):
        read(tmp_path / "c.parquet")


def test_a_damaged_parquet_page_is_refused(tmp_path):
    pl.DataFrame({"text": [letters(500)]}).write_parquet(file := tmp_path / "c.parquet")
    file.write_bytes(b"PAR1" + b"\xff" * 20 + file.read_bytes()[24:])
    with pytest.raises(InputError, match="not whole Parquet"):
        read(file)
