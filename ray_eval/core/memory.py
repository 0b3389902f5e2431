"""Files that live in this process, for steps that are to leave none behind."""

from dataclasses import dataclass, field, replace

import pyarrow as pa

from ray_eval.core.files import Location


@dataclass(frozen=True)
class InMemory(Location):
    """As much of a folder as a store needs to prepare, score and reduce."""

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
