"""A store's files, read and written through an outage or a full disk."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from ray_eval.core.errors import EvaluationError, is_out_of_memory, summarize
from ray_eval.core.files import Location, patiently
from ray_eval.store import checksums, layout
from ray_eval.store.layout import StorePath

T = TypeVar("T")


class StoreError(EvaluationError):
    """The store stayed out of order for longer than the job's patience."""


def is_store(out: str) -> bool:
    try:
        return (Location.parse(out) / layout.MARKER).size() is not None
    except OSError:  # opening it will say what is wrong
        return False


@dataclass(frozen=True)
class StoreFiles:
    root: Location
    patience: float = 0

    def locate(self, path: StorePath) -> Location:
        return self.root / path

    def size(self, file: StorePath) -> int | None:
        return self._patiently(self.locate(file).size)

    def holds(self, file: StorePath) -> bool:
        return self.size(file) is not None

    def sizes(self, folder: StorePath, *, recursive: bool = False) -> dict[str, int]:
        """Returns the size of each file in the folder, by name."""
        return self._patiently(lambda: self.locate(folder).files(recursive=recursive))

    def times(self, folder: StorePath) -> dict[str, float]:
        """Returns when each file in the folder last changed, in seconds and by name."""
        stamps = self._patiently(self.locate(folder).stamps)
        return {name: changed / 1e9 for name, (_, changed) in stamps.items()}

    def entries(self, folder: StorePath) -> list[str]:
        """Returns the names of the files and folders that are directly in the folder."""
        return list(self._patiently(self.locate(folder).entries))

    def read(self, file: StorePath, offset: int = 0, size: int | None = None) -> bytes | None:
        """Returns the file or a stretch of it, or None if there is no such file."""

        def read() -> bytes | None:
            try:
                if size is None:
                    return self.locate(file).read()
                with self.locate(file).open() as opened:
                    return bytes(opened.read_at(size, offset))
            except FileNotFoundError:
                return None

        return self._patiently(read)

    def write(self, file: StorePath, content: bytes) -> None:
        self._patiently(lambda: self.locate(file).write(content))

    def write_if_changed(self, file: StorePath, content: bytes) -> None:
        """Writes the file, unless it already holds this."""
        if self.read(file) != content:
            self.write(file, content)

    def delete(self, path: StorePath) -> None:
        self._patiently(self.locate(path).delete)

    def read_parquet(self, file: StorePath, columns: list[str] | None = None) -> pa.Table | None:
        """Returns None if the file is missing or damaged."""
        content = self.read(file) or b""
        if not checksums.is_intact(content):
            return None
        try:
            opened = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
            return opened.read(columns, use_threads=False).replace_schema_metadata()
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if checksums.has_checksum(content) or is_out_of_memory(error):
                raise  # the file is not at fault
            return None

    def write_parquet(self, file: StorePath, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        marked = table.replace_schema_metadata(checksums.BLANK)
        pq.write_table(marked, sink, compression="zstd", write_statistics=False)
        self.write(file, checksums.filled_in(sink.getvalue().to_pybytes()))

    def read_arrow(self, file: StorePath, columns: list[str] | None = None) -> pa.Table | None:
        """Returns None if the file is missing or damaged."""
        content = self.read(file) or b""
        if not checksums.has_checksum(content) or not checksums.is_intact(content):
            return None
        names = pa.ipc.open_file(content).schema.names
        wanted = [number for number, name in enumerate(names) if name in (columns or names)]
        options = pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
        return pa.ipc.open_file(content, options=options).read_all().replace_schema_metadata()

    def write_arrow(self, file: StorePath, table: pa.Table) -> int:
        """Returns the file's size. Parquet would take several times a long list's memory."""
        sink = pa.BufferOutputStream()
        marked = table.replace_schema_metadata(checksums.BLANK)
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_file(sink, marked.schema, options=options) as writer:
            writer.write_table(marked)
        content = checksums.filled_in(sink.getvalue().to_pybytes())
        self.write(file, content)
        return len(content)

    def each(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Calls the function on each item, side by side where the store is far away."""
        is_exiting = not threading.main_thread().is_alive()  # Python then starts no thread
        items = list(items)
        if self.root.is_local or len(items) < 2 or is_exiting:
            return [function(item) for item in items]
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(function, items))

    def _patiently(self, operation: Callable[[], T]) -> T:
        def attempt() -> T:
            # A folder that is no longer mounted would look like an empty store.
            marker = self.locate(layout.MARKER)
            if self.root.is_local and marker.size() is None:
                raise FileNotFoundError(f"{marker} is gone")
            return operation()

        try:
            return patiently(attempt, self.patience, f"the store {self.root}")
        except OSError as error:
            raise StoreError(
                f"The store {self.root} is unavailable ({summarize(error)}). Fix that and run "
                "the job again: the shards that were committed are kept."
            ) from None
