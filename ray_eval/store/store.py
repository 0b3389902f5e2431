"""The store's layout, and every write to it. docs/tables.md draws the folders."""

import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import Outline, Part, TokenizedCorpus, scored_in
from ray_eval.errors import EvaluationError, InputError, summarize
from ray_eval.files import Location, patiently
from ray_eval.fingerprints import digest
from ray_eval.store.schemas import FORMAT_VERSION, SCHEMAS
from ray_eval.windows import Specials

T = TypeVar("T")
Row = dict[str, Any]

SEAL_BYTES = 4
_LABELS = ("series", "step", "tags")
_NAMES = ("model", "corpus", "model_source", "tokenizer", "corpus_source", "listed_at", *_LABELS)


class StoreError(EvaluationError):
    """The store stayed out of order for longer than the job's patience."""


@dataclass(frozen=True)
class Store:
    root: Location
    patience: float = 0

    @classmethod
    def open(cls, out: str, patience: float = 0, *, create: bool = False) -> "Store":
        store = cls(Location.parse(out), patience)
        marker = store._marker
        try:
            if marker.size() is None:
                if not create:
                    raise InputError(f"{store.root} holds no results. Give the job's --out.")
                marker.write(json.dumps({"format": FORMAT_VERSION}).encode())
            version = json.loads(marker.read())["format"]
        except OSError as error:
            raise InputError(
                f"Cannot use {store.root} as the store ({summarize(error)}). Give --out a folder "
                "or a bucket that you can write to."
            ) from None
        except (json.JSONDecodeError, KeyError, TypeError):
            raise InputError(f"{marker} is not ray-eval's. Give --out another folder.") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{store.root} has the newer format {version}. Upgrade ray-eval.")
        return store

    def keep_texts(self, key: str, content: bytes) -> Location:
        file = self.root / "cache" / "texts" / f"{key}.jsonl"
        if self._patiently(file.size) != len(content):
            self._write(file, content)
        return file

    def cached(self, name: str, compute: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """Computes a table once, or again if its file is lost."""
        file = self.root / "cache" / f"{name}.parquet"
        if (table := _from_parquet(self._read(file))) is not None:
            return pl.DataFrame(table)
        frame = compute()
        self._write(file, _to_parquet(frame.to_arrow()))
        return frame

    # Tokenizers, which spell the ids in the tables.

    def keep_tokenizer(self, tokenizer: Tokenizer) -> None:
        file, content = self._tokenizer_file(tokenizer.fingerprint), tokenizer.to_json().encode()
        if self._patiently(file.size) != len(content):
            self._write(file, content)

    def tokenizer(self, fingerprint: str) -> Tokenizer:
        if (content := self._read(file := self._tokenizer_file(fingerprint))) is None:
            raise StoreError(f"{file} is missing. Run its job again with --rescore.")
        return Tokenizer.from_json(content.decode())

    # Tokenized corpora. The description is written last, and marks one as whole.

    def load_corpus(self, key: str) -> TokenizedCorpus | None:
        folder = self._corpus_folder(key)
        if (content := self._read(folder / "corpus.json")) is None:
            return None
        saved = json.loads(content)
        parts = tuple(Part(**part) for part in saved["parts"])
        sizes = self._patiently(folder.files)
        if any(sizes.get(part.name) != part.file_size for part in parts):
            return None
        specials = Specials(**saved["specials"])
        return TokenizedCorpus(key, saved["tokenizer_fingerprint"], specials, parts)

    def save_corpus(self, corpus: TokenizedCorpus) -> None:
        content = json.dumps(asdict(corpus)).encode()
        self._write(self._corpus_folder(corpus.key) / "corpus.json", content)

    def part_writer(self, key: str, batch: int) -> Callable[[pa.Table], tuple[str, int]]:
        numbers = itertools.count()

        def write(table: pa.Table) -> tuple[str, int]:
            name, content = f"{batch:06}-{next(numbers):06}.parquet", _to_parquet(table)
            self._write(self._corpus_folder(key) / name, content)
            return name, len(content)

        return write

    def read_outline(self, corpus: TokenizedCorpus, part: int) -> Outline:
        has_prompts = corpus.parts[part].targets < corpus.parts[part].tokens
        table = self.read_part(corpus, part, ["length", "scored"] if has_prompts else ["length"])
        return Outline(table["length"].to_numpy(), scored_in(table))

    def read_part(
        self, corpus: TokenizedCorpus, part: int, columns: list[str] | None = None
    ) -> pa.Table:
        file = self._corpus_folder(corpus.key) / corpus.parts[part].name
        if (table := _from_parquet(self._read(file), columns)) is None:
            self._patiently(file.delete)
            raise StoreError(f"{file} is missing or damaged. Run the job again to make it anew.")
        return table

    # Shards, in a folder for each way of scoring an evaluation. Paths are from the root.

    def committed(self, folder: str) -> dict[str, int]:
        """The files' sizes, by name."""
        return self._patiently((self.root / folder).files)

    def commit(self, folder: str, name: str, sums: pa.Table) -> None:
        self._write(self.root / folder / name, _to_parquet(sums))

    def read_shard(self, folder: str, name: str) -> pa.Table | None:
        """None if it is missing or damaged."""
        return _from_parquet(self._read(self.root / folder / name))

    def discard_shards(self, path: str) -> None:
        self._patiently((self.root / path).delete)

    def note_suspect(self, folder: str, name: str, suspect: str) -> None:
        self._write(self.root / folder / f"{name}.suspect", suspect.encode())

    def suspect(self, folder: str, name: str) -> str | None:
        content = self._read(self.root / folder / f"{name}.suspect")
        return content.decode() if content else None

    # A reference's states and head: bytes, and then their checksum, which starts from a seal.

    def holds(self, path: str) -> bool:
        return self._patiently((self.root / path).size) is not None

    def write_sealed(self, path: str, content: bytes, seal: int = 0) -> None:
        self._write(self.root / path, content + zlib.crc32(content, seal).to_bytes(SEAL_BYTES))

    def read_sealed(self, path: str, seal: int = 0) -> bytes | None:
        """None if it is missing, damaged or under another seal."""
        whole = self._read(self.root / path) or b""
        content = whole[:-SEAL_BYTES]
        return (
            content
            if whole[-SEAL_BYTES:] == zlib.crc32(content, seal).to_bytes(SEAL_BYTES)
            else None
        )

    # Tables. An evaluation's row in `results` is written last, and marks it as finished.

    def write_table(self, name: str, key: str, frames: Iterable[pl.DataFrame]) -> None:
        """The rows of one evaluation or comparison, whose id is a table's first column."""
        folder, written = self.root / name / key, set()
        for number, frame in enumerate(frames):
            written.add(file := f"{number:06}.parquet")
            labelled = frame.with_columns(pl.lit(key).alias(next(iter(SCHEMAS[name]))))
            self._write(folder / file, _typed(name, labelled))
        for stale in self._patiently(folder.files).keys() - written:
            if stale.endswith(".parquet"):
                self._patiently((folder / stale).delete)

    def keys(self, table: str) -> list[str]:
        files = self._patiently(lambda: (self.root / table).files(recursive=True))
        return [name.partition("/")[0] for name in files if name.endswith("/000000.parquet")]

    def has_table(self, name: str, key: str) -> bool:
        return self.holds(f"{name}/{key}/000000.parquet")

    def is_damaged(self, path: str) -> bool:
        return _from_parquet(self._read(self.root / path), columns=[]) is None

    def read_table(self, name: str, key: str, columns: list[str] | None = None) -> pl.DataFrame:
        """Of a table that has one file for each evaluation or comparison."""
        file = self.root / name / key / "000000.parquet"
        if (table := _from_parquet(self._read(file), columns)) is None:
            raise StoreError(f"{file} is missing or damaged. Run its job again with --rescore.")
        return pl.DataFrame(table)

    def rows(self, name: str, key: str) -> list[Row]:
        """No rows, of an optional table that was not asked for."""
        return self.read_table(name, key).to_dicts() if self.has_table(name, key) else []

    def listings(self, evaluation_id: str) -> list[Row]:
        """Its rows in `results`: one for each pair of names that it was asked for by."""
        return [row for _, row in self._rows("results", evaluation_id)]

    def result(self, evaluation_id: str) -> Row | None:
        return max(self.listings(evaluation_id), key=lambda row: row["created_at"], default=None)

    def write_result(self, row: Row) -> None:
        """Also brings up to date the rows that list the evaluation under other names."""
        for listing in self.listings(row["evaluation_id"]):
            self._write_listing(row | {name: listing[name] for name in _NAMES})
            if (listing["model"], listing["corpus"]) == (row["model"], row["corpus"]):
                row = row | {"listed_at": listing["listed_at"]}  # scored again, but no newer
        self._write_listing(row)

    def list_under(self, evaluation_id: str, names: Row) -> Row:
        """The row of a finished evaluation under these names, added if it is not there."""
        listing = self.row_at(self._listing_file(names | {"evaluation_id": evaluation_id}))
        if listing is None:
            return self.list_again(next(self._rows("results", evaluation_id))[1] | names)
        labels = {name: names[name] for name in _LABELS}
        # A job that gives none leaves alone those that another gave.
        if any(labels.values()) and listing | labels != listing:
            self._write_listing(listing := listing | labels)
        return listing

    def list_again(self, listing: Row) -> Row:
        self._write_listing(row := listing | {"listed_at": datetime.now(UTC)})
        return row

    def write_summary(self, run_id: str, markdown: str) -> None:
        for name in f"summaries/{run_id}.md", "summary.md":
            self._write(self.root / name, markdown.encode())

    def write_report(self, page: str) -> Location:
        self._write(file := self.root / "report.html", page.encode(errors="replace"))
        return file

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Side by side where the store is far away."""
        with ThreadPoolExecutor(1 if self.root.is_local else 16) as pool:
            return list(pool.map(function, items))

    def comparison(self, comparison_id: str) -> Row | None:
        rows = (row for _, row in self._rows("comparisons", comparison_id))
        return max(rows, key=lambda row: row["created_at"], default=None)

    def write_comparison(self, row: Row) -> None:
        """Takes away any row that gives older figures under other names, with its verdict."""
        names = [row[name] for name in ("reference", "candidate", "corpus", "is_noise_floor")]
        file = self.root / "comparisons" / row["comparison_id"] / f"{digest(names)[:16]}.parquet"
        self._write(file, _typed("comparisons", pl.DataFrame([row], SCHEMAS["comparisons"])))
        for other, listed in self._rows("comparisons", row["comparison_id"]):
            if listed["created_at"] < row["created_at"]:
                self._patiently(other.delete)

    def _rows(self, table: str, key: str) -> Iterator[tuple[Location, Row]]:
        """Of a table that has a file for each row."""
        folder = self.root / table / key
        files = [folder / n for n in self._patiently(folder.files) if n.endswith(".parquet")]
        return ((file, row) for file in files if (row := self.row_at(file)))

    def row_at(self, file: Location) -> Row | None:
        table = _from_parquet(self._read(file))
        return None if table is None else dict(table.to_pylist()[0])

    def _write_listing(self, row: Row) -> None:
        content = _typed("results", pl.DataFrame([row], SCHEMAS["results"]))
        self._write(self._listing_file(row), content)

    def _listing_file(self, row: Row) -> Location:
        name = digest([row["model"], row["corpus"]])[:16]
        return self.root / "results" / str(row["evaluation_id"]) / f"{name}.parquet"

    @property
    def _marker(self) -> Location:
        return self.root / "store.json"

    def _tokenizer_file(self, fingerprint: str) -> Location:
        return self.root / "tokenizers" / f"{fingerprint}.json"

    def _corpus_folder(self, key: str) -> Location:
        return self.root / "cache" / "tokenized" / key

    def _write(self, file: Location, content: bytes | pa.Buffer) -> None:
        self._patiently(lambda: file.write(content))

    def _read(self, file: Location) -> bytes | None:
        def read() -> bytes | None:
            try:
                return file.read()
            except FileNotFoundError:
                return None

        return self._patiently(read)

    def _patiently(self, operation: Callable[[], T]) -> T:
        def attempt() -> T:
            # A folder that is no longer mounted would look like an empty store.
            if self.root.is_local and self._marker.size() is None:
                raise FileNotFoundError(f"{self._marker} is gone")
            return operation()

        try:
            return patiently(attempt, self.patience)
        except OSError as error:
            raise StoreError(
                f"The store {self.root} is out of order ({summarize(error)}). Mend that and run "
                "the job again: the shards that were committed are kept."
            ) from None


def _typed(table: str, frame: pl.DataFrame) -> bytes:
    columns = (pl.col(name).cast(dtype) for name, dtype in SCHEMAS[table].items())
    frame.select(columns).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def _to_parquet(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table, sink, compression="zstd", write_page_checksum=True, write_statistics=False
    )
    return sink.getvalue()


def _from_parquet(content: bytes | None, columns: list[str] | None = None) -> pa.Table | None:
    try:
        file = pq.ParquetFile(pa.BufferReader(content or b""), page_checksum_verification=True)
        return file.read(columns, use_threads=False)
    except (pa.ArrowException, OSError):
        return None
