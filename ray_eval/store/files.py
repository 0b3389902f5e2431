"""A store's files, read and written through an outage or a full disk."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from ray_eval.core.errors import EvaluationError, InputError, summarize
from ray_eval.core.files import Location, patiently
from ray_eval.store import layout
from ray_eval.store.layout import StorePath
from ray_eval.store.schemas import FORMAT_VERSION

T = TypeVar("T")


class StoreError(EvaluationError):
    """The store stayed out of order for longer than the job's patience."""


@dataclass(frozen=True)
class StoreFiles:
    root: Location
    patience: float = 0

    @classmethod
    def open(cls, out: str, patience: float = 0, *, create: bool = False) -> Self:
        store = cls(Location.parse(out), patience)
        marker = store.locate(layout.MARKER)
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

    def locate(self, path: StorePath) -> Location:
        return self.root / path

    def size(self, file: StorePath) -> int | None:
        return self._patiently(self.locate(file).size)

    def holds(self, file: StorePath) -> bool:
        return self.size(file) is not None

    def sizes(self, folder: StorePath, *, recursive: bool = False) -> dict[str, int]:
        """Of the files in a folder, by name."""
        return self._patiently(lambda: self.locate(folder).files(recursive=recursive))

    def read(self, file: StorePath) -> bytes | None:
        def read() -> bytes | None:
            try:
                return self.locate(file).read()
            except FileNotFoundError:
                return None

        return self._patiently(read)

    def write(self, file: StorePath, content: bytes | pa.Buffer) -> None:
        self._patiently(lambda: self.locate(file).write(content))

    def write_once(self, file: StorePath, content: bytes) -> None:
        """For a file whose name says what it holds."""
        if self.size(file) != len(content):
            self.write(file, content)

    def delete(self, path: StorePath) -> None:
        self._patiently(self.locate(path).delete)

    def read_parquet(self, file: StorePath, columns: list[str] | None = None) -> pa.Table | None:
        """None if it is missing or damaged."""
        content = pa.BufferReader(self.read(file) or b"")
        try:
            opened = pq.ParquetFile(content, page_checksum_verification=True)
            return opened.read(columns, use_threads=False)
        except (pa.ArrowException, OSError):
            return None

    def write_parquet(self, file: StorePath, table: pa.Table) -> int:
        """Returns the file's size."""
        sink = pa.BufferOutputStream()
        pq.write_table(
            table, sink, compression="zstd", write_page_checksum=True, write_statistics=False
        )
        self.write(file, content := sink.getvalue())
        return len(content)

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Side by side where the store is far away."""
        with ThreadPoolExecutor(1 if self.root.is_local else 16) as pool:
            return list(pool.map(function, items))

    def _patiently(self, operation: Callable[[], T]) -> T:
        def attempt() -> T:
            # A folder that is no longer mounted would look like an empty store.
            if self.root.is_local and (marker := self.locate(layout.MARKER)).size() is None:
                raise FileNotFoundError(f"{marker} is gone")
            return operation()

        try:
            return patiently(attempt, self.patience)
        except OSError as error:
            raise StoreError(
                f"The store {self.root} is out of order ({summarize(error)}). Mend that and run "
                "the job again: the shards that were committed are kept."
            ) from None
