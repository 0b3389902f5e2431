"""The store's layout, and every write to it. docs/tables.md draws the folders."""

import io
import itertools
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ray_eval.corpus.tokens import Part, TokenizedCorpus
from ray_eval.errors import EvaluationError, InputError, summarize
from ray_eval.files import Location, patiently
from ray_eval.fingerprints import digest
from ray_eval.store.schemas import FORMAT_VERSION, TABLES
from ray_eval.windows import Ints, Specials

T = TypeVar("T")
Row = dict[str, Any]

_NAMES = ("model", "corpus", "model_source", "tokenizer", "corpus_source")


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

    def read_lengths(self, corpus: TokenizedCorpus, part: int) -> Ints:
        """The number of tokens in each of the part's documents."""
        lengths: Ints = self.read_part(corpus, part, ["length"])["length"].to_numpy()
        return lengths

    def read_part(
        self, corpus: TokenizedCorpus, part: int, columns: list[str] | None = None
    ) -> pa.Table:
        file = self._corpus_folder(corpus.key) / corpus.parts[part].name
        if (table := _from_parquet(self._read(file), columns)) is None:
            self._patiently(file.delete)
            raise StoreError(f"{file} is missing or damaged. Run the job again to make it anew.")
        return table

    # Shards, in a folder for each way of scoring an evaluation.

    def committed(self, folder: str) -> set[str]:
        return set(self._patiently(self._shards(folder).files))

    def is_committed(self, folder: str, name: str) -> bool:
        return self._patiently((self._shards(folder) / name).size) is not None

    def commit(self, folder: str, name: str, sums: pa.Table) -> None:
        self._write(self._shards(folder) / name, _to_parquet(sums))

    def read_shard(self, folder: str, name: str) -> pa.Table | None:
        """None if it is missing or damaged."""
        return _from_parquet(self._read(self._shards(folder) / name))

    def discard_shards(self, path: str) -> None:
        self._patiently(self._shards(path).delete)

    def note_suspect(self, folder: str, name: str, suspect: str) -> None:
        self._write(self._shards(folder) / f"{name}.suspect", suspect.encode())

    def suspect(self, folder: str, name: str) -> str | None:
        content = self._read(self._shards(folder) / f"{name}.suspect")
        return content.decode() if content else None

    # Tables. An evaluation's row in `results` is written last, and marks it as finished.

    def write_table(self, name: str, evaluation_id: str, frames: Iterable[pl.DataFrame]) -> None:
        folder, written = self.root / name / evaluation_id, set()
        for number, frame in enumerate(frames):
            written.add(file := f"{number:06}.parquet")
            labelled = frame.with_columns(evaluation_id=pl.lit(evaluation_id))
            self._write(folder / file, _typed(name, labelled))
        for stale in self._patiently(folder.files).keys() - written:
            if stale.endswith(".parquet"):
                self._patiently((folder / stale).delete)

    def listings(self, evaluation_id: str) -> list[Row]:
        """Its rows in `results`: one for each pair of names that it was asked for by."""
        folder = self.root / "results" / evaluation_id
        files = [name for name in self._patiently(folder.files) if name.endswith(".parquet")]
        tables = (_from_parquet(self._read(folder / name)) for name in files)
        return [table.to_pylist()[0] for table in tables if table is not None]

    def result(self, evaluation_id: str) -> Row | None:
        return max(self.listings(evaluation_id), key=lambda row: row["created_at"], default=None)

    def write_result(self, row: Row) -> None:
        """Also brings up to date the rows that list the evaluation under other names."""
        for listing in self.listings(row["evaluation_id"]):
            self._write_listing(row | {name: listing[name] for name in _NAMES})
        self._write_listing(row)

    def list_under(self, evaluation_id: str, names: dict[str, str]) -> Row:
        """The row of a finished evaluation under these names, added if it is not there."""
        listings = self.listings(evaluation_id)
        for listing in listings:
            if (listing["model"], listing["corpus"]) == (names["model"], names["corpus"]):
                return listing
        self._write_listing(row := listings[0] | names)
        return row

    def _write_listing(self, row: Row) -> None:
        name = f"{digest([row['model'], row['corpus']])[:16]}.parquet"
        content = _typed("results", pl.DataFrame([row]))
        self._write(self.root / "results" / row["evaluation_id"] / name, content)

    @property
    def _marker(self) -> Location:
        return self.root / "store.json"

    def _corpus_folder(self, key: str) -> Location:
        return self.root / "cache" / "tokenized" / key

    def _shards(self, path: str) -> Location:
        return self.root / "shards" / path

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
    columns = (pl.col(name).cast(dtype) for name, dtype in TABLES[table].items())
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
