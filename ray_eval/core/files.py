"""Files on a disk, in a bucket or in memory, behind one small interface."""

import functools
import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from ray_eval.core.errors import InputError, printable, summarize

T = TypeVar("T")

# File times are coarse, so a file this fresh could change again and keep its times.
SETTLING_SECONDS = 2
GCS_RETRY_SECONDS = 15


@dataclass(frozen=True, order=True)
class Location:
    """An absolute path, or an s3:// or gs:// URL."""

    url: str

    @classmethod
    def parse(cls, text: str) -> "Location":
        scheme, is_url, rest = text.partition("://")
        if not is_url:
            return cls(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111
        if scheme not in ("s3", "gs"):
            raise InputError(f"{scheme}:// is not supported. Give a path, s3:// or gs://.")
        if not re.fullmatch(r"[\w.-]+(/.*)?", rest) or re.search(r"\?\w+=", rest):
            # The URL is not repeated, since it may hold a password.
            raise InputError(
                f"Write a URL as {scheme}://BUCKET/PATH, and give credentials and the endpoint "
                "in the environment."
            )
        return cls(text.rstrip("/"))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return self.url.startswith("/")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.url.rpartition("/")[0] or "/")

    @property
    def path(self) -> str:
        """This is the path within the file system, without a scheme."""
        return self.url if self.is_local else self.url.partition("://")[2]

    @property
    def filesystem(self) -> fs.FileSystem:
        return _filesystem("/" if self.is_local else "/".join(self.url.split("/")[:3]))

    def size(self) -> int | None:
        """Returns the size of the file, or None if there is no file here."""
        info = self.filesystem.get_file_info(self.path)
        return int(info.size) if info.is_file else None

    def is_folder(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.Directory)

    def exists(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type != fs.FileType.NotFound)

    def entries(self) -> dict[str, bool]:
        """Returns the names in this folder, in order, each with whether it is a folder."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return dict(sorted((info.base_name, not info.is_file) for info in found))

    def files(self, *, recursive: bool = False) -> dict[str, int]:
        """Returns the sizes of the files in this folder, by relative name and in order of it."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        found = {
            info.path[len(self.path) :].lstrip("/"): info.size
            for info in self.filesystem.get_file_info(selector)
            if info.is_file
        }
        return dict(sorted(found.items()))

    def stamps(self) -> dict[str, tuple[int, int]]:
        """Returns the size of each file at any depth, and when it last changed, in nanoseconds."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=True)
        files = self.filesystem.get_file_info(selector)
        start = len(self.path) + 1
        return {info.path[start:]: (info.size, info.mtime_ns) for info in files if info.is_file}

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def write(self, content: bytes | pa.Buffer) -> None:
        """Readers see all of the content or none of it."""
        if not self.is_local:
            with self.filesystem.open_output_stream(self.path, compression=None) as upload:
                upload.write(content)
            return
        target = Path(self.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def delete(self) -> None:
        """Deletes the file or folder, if it is there."""
        try:
            if self.is_folder():
                self.filesystem.delete_dir(self.path)
            else:
                self.filesystem.delete_file(self.path)
        except FileNotFoundError:
            pass


@dataclass(frozen=True)
class InMemory(Location):
    """Files that live in this process. It does as much as a store needs to score and reduce."""

    url: str = "memory://ray-eval"
    contents: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)

    def __truediv__(self, name: str) -> "InMemory":
        return replace(self, url=f"{self.url}/{name}")

    def fork(self) -> "InMemory":
        """Returns a copy that has the same files, and keeps later writes to itself."""
        return replace(self, contents=dict(self.contents))

    def size(self) -> int | None:
        return len(self.contents[self.url]) if self.url in self.contents else None

    def files(self, *, recursive: bool = False) -> dict[str, int]:
        sizes = {}
        for url in sorted(self._within()):
            name = url.removeprefix(f"{self.url}/")
            if recursive or "/" not in name:
                sizes[name] = len(self.contents[url])
        return sizes

    def open(self) -> pa.NativeFile:
        if self.url not in self.contents:
            raise FileNotFoundError(self.url)
        return pa.BufferReader(self.contents[self.url])

    def write(self, content: bytes | pa.Buffer) -> None:
        self.contents[self.url] = bytes(content)

    def delete(self) -> None:
        for url in self.url, *self._within():
            self.contents.pop(url, None)

    def _within(self) -> list[str]:
        return [url for url in list(self.contents) if url.startswith(f"{self.url}/")]


def patiently(operation: Callable[[], T], seconds: float, what: object = "a file") -> T:
    """Tries again through a full disk or an outage, and raises the last error after `seconds`."""
    give_up = time.monotonic() + seconds
    pause = 0.1
    has_told = False
    while True:
        try:
            return operation()
        except OSError as error:
            if time.monotonic() >= give_up:
                raise
            if pause > 1 and not has_told:
                notice = f"Waiting up to {seconds:g} s for {what} ({summarize(error)})."
                print(printable(notice), file=sys.stderr)
                has_told = True
        pause = min(2 * pause, 5)
        time.sleep(pause)


def unseen(path: Location) -> str:
    """Words the error for a local path that this node does not have."""
    return (
        f"The node {socket.gethostname()} does not see {path} as the driver did. Put it on storage "
        "that every node mounts at that path, or in a bucket (s3:// or gs://)."
    )


def cache_folder() -> Path:
    """Returns where this machine keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ray-eval"


@functools.cache
def _filesystem(root: str) -> fs.FileSystem:
    if root == "/":
        return fs.LocalFileSystem()
    # Google's client would retry for a quarter of an hour, even without credentials.
    limit = f"?retry_limit_seconds={GCS_RETRY_SECONDS}" if root.startswith("gs:") else ""
    # Unlike S3FileSystem(), from_uri honours AWS_ENDPOINT_URL.
    return fs.FileSystem.from_uri(root + limit)[0]
