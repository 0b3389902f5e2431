"""A checksum of a whole file, kept in its footer, where other readers pass over it.

Parquet's page checksums do not do this job. They leave out the page headers and the footer, polars
neither writes nor verifies them, and Arrow files have none.
"""

import zlib

_MARK = b"ray-eval-crc32:"
_DIGITS = 8
BLANK = {"checksum": _MARK.decode() + "0" * _DIGITS}
"""The metadata to write a file with, so that `filled_in` has a place for the checksum."""


def filled_in(content: bytes) -> bytes:
    at = content.rindex(_MARK) + len(_MARK)
    view = memoryview(content)
    return b"".join([view[:at], _checksum(view, at), view[at + _DIGITS :]])


def has_checksum(content: bytes) -> bool:
    return content.rfind(_MARK) >= 0


def is_intact(content: bytes) -> bool:
    """A file of format 1 has no checksum, and passes unless it is truncated."""
    found = content.rfind(_MARK)
    if found < 0:
        return content.endswith(b"PAR1")
    at = found + len(_MARK)
    return content[at : at + _DIGITS] == _checksum(memoryview(content), at)


def _checksum(view: memoryview, at: int) -> bytes:
    return b"%08x" % zlib.crc32(view[at + _DIGITS :], zlib.crc32(view[:at]))
