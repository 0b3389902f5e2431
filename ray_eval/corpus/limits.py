"""The limits on a corpus. docs/corpora.md states each of them."""

# A document and its tokens are held whole, which takes under 2 GB at this size.
RECORD_BYTES = 100 * 10**6
RECORD_IDS = RECORD_BYTES // 4
NESTING = 100
MESSAGES = 1000

# Text compresses to a third of its size, and logs to a fiftieth.
COMPRESSION_RATIO = 200
ALWAYS_DECOMPRESSED_BYTES = 2**27
# Decompressing is quick, so this much of an archive is checked before any of it is tokenized.
CHECKED_AHEAD_BYTES = 8 * 2**20

TOO_LONG = f"a record may have {RECORD_BYTES // 10**6} MB at most. Split it."
TOO_DEEP = f"a record may nest {NESTING} levels deep at most. Flatten it."
TOO_COMPRESSED = (
    f"it unpacks to over {COMPRESSION_RATIO} times its size, which text does not. If it really is "
    "text, store it uncompressed."
)


def is_too_compressed(decompressed_size: int, stored_size: int) -> bool:
    return decompressed_size > ALWAYS_DECOMPRESSED_BYTES + COMPRESSION_RATIO * stored_size
