import json
import random

from ray_eval import Corpus
from ray_eval.corpus import pieces, selection
from ray_eval.corpus.listing import find_corpus


def batches_of(files):
    corpus = files.given
    batches = [selection.Batch(some) for some in pieces.batches(files.files, corpus)]
    return selection.coordinate(
        batches, corpus, lambda some: [selection.count(b, corpus) for b in some]
    )


def read(source, **keys):
    """The documents that a corpus gives, without Ray."""
    files = find_corpus(Corpus(source=source, **keys))
    return [one for batch in batches_of(files) for one in selection.selected(batch, files.given)]


def texts_of(source, **keys):
    return [document.text for document in read(source, **keys) if not document.skip]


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


def write_files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
