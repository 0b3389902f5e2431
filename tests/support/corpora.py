import json
import random


def write_jsonl(path, records):
    """A bare string is a record's text."""
    lines = (
        json.dumps({"text": r} if isinstance(r, str) else r, ensure_ascii=False) for r in records
    )
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def letters(length, seed=0):
    """ASCII, so that its length is its number of byte tokens."""
    return "".join(random.Random(seed * 100_003 + length).choices("abcdefg  \n", k=length))


def round_the_limit(limit):
    """Documents that, with or without a prefix, just miss, just fill and just pass a window."""
    lengths = [1, *range(limit - 3, limit + 2), 2 * limit - 1, 2 * limit, 2 * limit + 1]
    return [*(letters(length) for length in lengths), "", "né 𝄞 </s> 語\n"]
