"""What a corpus may not exceed. docs/corpora.md states each."""

# A document and its tokens are held whole, which takes under 2 GB at this size.
RECORD_BYTES = 100 * 10**6
RECORD_IDS = RECORD_BYTES // 4
NESTING = 100
MESSAGES = 1000
# Text packs to a third, and logs to a fiftieth.
UNPACKING_RATIO, UNPACKED_FREELY = 200, 2**27
# Unpacking is quick, so this much of an archive is tried before any of it is tokenized.
SCOUTED = 8 * 2**20

TOO_LONG = f"a record may have {RECORD_BYTES // 10**6} MB at most. Split it."
TOO_DEEP = f"a record may nest {NESTING} levels deep at most. Flatten it."
TOO_PACKED = (
    f"it unpacks to over {UNPACKING_RATIO} times its size, which text does not. If it really is "
    "text, store it uncompressed."
)


def is_too_packed(unpacked: int, packed: int) -> bool:
    return unpacked > UNPACKED_FREELY + UNPACKING_RATIO * packed
