"""Finds the ids that separate the documents of a stream, which need not be the tokenizer's EOS."""

import re

import numpy as np

from ray_eval.corpus.pretokenized import TokenCorpus, token_bytes
from ray_eval.corpus.streams import Unreadable
from ray_eval.spec.windows import Ints

# Of a chat's ends of turn, all but the last are followed by another turn.
_SHARE_BEFORE_TURNS = 1 / 3
_ROLE_MARKER = re.compile(r"\s*(<\|(user|assistant)\|>|\[INST\]|(USER|ASSISTANT):)")
_MARKER_IDS = 20
_ENDS_READ = 1000
_CURE = "Save a row for each document, or score the stream as it is with --protocol gptq."


def find_separators(head: Ints, last: int, corpus: TokenCorpus) -> list[int]:
    """Returns a stream's separators, given its first ids and its last one."""
    vocabulary = token_bytes(corpus.tokenizer)
    found = set(np.intersect1d(np.append(head, last), vocabulary.specials).tolist())
    delimiters = set(vocabulary.delimiters)
    known = set(corpus.separators)
    bos, eos = corpus.tokenizer.specials.bos, corpus.tokenizer.specials.eos

    # A chat model's BOS and EOS may mark turns. They separate documents only where seen to.
    if eos is not None and eos not in delimiters and _holds_chats(head, eos, corpus):
        if found & delimiters:
            return sorted(delimiters)
        fault = f"it holds chats whose turns end with {_name(eos, corpus)}, and nothing ends a chat"
    elif bos is not None and bos in delimiters and _opens_chats(head, corpus):
        return [bos]
    elif np.isin(head[1:], list(known)).any():
        return sorted(delimiters | (known & found))
    else:
        # Writers put their separator before each document, or after each.
        others = found - known
        if others <= {int(head[0])} or others == {last}:
            return sorted(known | others)
        fault = f"it has {_name(min(others), corpus)}, which may or may not separate its documents"

    if corpus.reading.is_one_document:
        return sorted(known)
    raise Unreadable(f"{fault}. {_CURE}")


def _holds_chats(ids: Ints, eos: int, corpus: TokenCorpus) -> bool:
    """Says whether EOS is often followed by a turn: maybe a line end, a marker, and some text."""
    vocabulary = token_bytes(corpus.tokenizer)
    specials = set(vocabulary.specials)
    markers = specials - {eos, *vocabulary.delimiters}
    spaces = {token for token, raw in enumerate(vocabulary.by_id) if raw.isspace()}
    ends = np.flatnonzero(ids == eos)
    turns = 0
    for end in ends.tolist():
        after = ids[end + 1 : end + 4].tolist()
        if after and after[0] in spaces:
            after = after[1:]
        elif after[:1] == [corpus.tokenizer.specials.bos]:
            continue  # That is how a text is wrapped, too.
        if len(after) > 1 and after[0] in markers and after[1] not in specials:
            turns += 1
    return turns > len(ends) * _SHARE_BEFORE_TURNS


def _opens_chats(ids: Ints, corpus: TokenCorpus) -> bool:
    """Says whether BOS opens each document, within which EOS ends turns, as in Zephyr's chats."""
    specials = corpus.tokenizer.specials
    ends = np.flatnonzero(ids == specials.eos)[:_ENDS_READ].tolist()
    following = (corpus.tokenizer.decode(ids[end + 1 : end + _MARKER_IDS]) for end in ends)
    turns = sum(bool(_ROLE_MARKER.match(text)) for text in following)
    openings = int(np.count_nonzero(ids == specials.bos))
    return openings > 1 and turns > len(ends) * _SHARE_BEFORE_TURNS


def _name(token: int, corpus: TokenCorpus) -> str:
    return f"{corpus.tokenizer.decode([token])!r} (id {token})"
