"""Questions become token ids, cut between prompt and ending as lm-evaluation-harness cuts them."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_eval.core.errors import InputError
from ray_eval.corpus.encoded import Encoded, Narrow, narrowed
from ray_eval.corpus.tasks.questions import Posed
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.windows import Ints

_CHOICE = pa.struct(
    {
        "shared": pa.int32(),  # first tokens that it has in common with the right answer
        "rest": pa.list_(pa.int32()),
        "targets": pa.int32(),
        "chars": pa.int32(),
        "text": pa.string(),
    }
)
_QUESTION = pa.struct({"answer": pa.int32(), "choices": pa.list_(_CHOICE)})


class Choice(NamedTuple):
    ids: Ints
    """The prompt's and then the ending's."""
    targets: int


class Questions(NamedTuple):
    right: Encoded
    """Each prompt with its right answer, which alone is scored."""
    column: pa.Array
    facts: dict[str, Any]
    """For the part, where the right answers alone do not tell them."""


def encode_questions(questions: Sequence[Posed], tokenizer: Tokenizer) -> Questions:
    cuts = [[_cut(*pair) for pair in question.pairs] for question in questions]
    rights = [own[question.answer] for own, question in zip(cuts, questions, strict=True)]
    whole = tokenizer.encode(["".join(pair) for pair in rights], parse_special_tokens=True)
    ids = dict(zip(map("".join, rights), _each(whole.ids, whole), strict=True))
    others = {
        text for own in cuts for pair in own for text in (pair[0], "".join(pair))
    } - ids.keys()
    ids |= zip(others, tokenizer.ids_of(list(others)), strict=True)

    choices = [
        [_choice(ids[pair[0]], ids["".join(pair)], tokenizer, one.place) for pair in own]
        for own, one in zip(cuts, questions, strict=True)
    ]
    answers = [own[one.answer] for own, one in zip(choices, questions, strict=True)]
    sizes = [(len(ending.encode()), len(ending)) for _, ending in rights]
    in_bytes, in_chars = (
        narrowed(_joined(map(_of_ending, answers, _each(shares, whole), [s[n] for s in sizes])))
        for n, shares in enumerate([whole.bytes, whole.chars])
    )
    right = Encoded(
        np.array([len(one.ids) for one in answers], np.int64),
        _joined(one.ids for one in answers).astype(np.int32),
        in_bytes,
        in_chars,
        _joined(np.arange(len(ids)) >= len(ids) - n for ids, n in answers).astype(bool),
        whole.fidelity,
    )
    column = pa.array(list(map(_stored, questions, choices)), _QUESTION)
    return Questions(right, column, _facts(questions, choices) if questions else {})


def choices_of(stored: dict[str, Any], right: Narrow) -> list[Choice]:
    """From a question's entry in the column, and the ids of its document."""
    return [
        Choice(_joined([right[: one["shared"]], np.array(one["rest"], np.int64)]), one["targets"])
        for one in stored["choices"]
    ]


def tokens_of_wrong_choices(questions: pa.ChunkedArray, window: int) -> Ints:
    """Returns, for each question, the tokens that its wrong choices add to the right one's.

    A choice shares its prompt with the right answer, unless the two are cut to `window` tokens at
    different places.
    """
    entries = questions.combine_chunks()
    counts = entries.field("choices").value_lengths().to_numpy()
    choices = entries.field("choices").flatten()
    own = choices.field("rest").value_lengths().to_numpy()
    lengths = choices.field("shared").to_numpy() + own

    firsts = np.cumsum(counts) - counts
    right_lengths = np.repeat(lengths[firsts + entries.field("answer").to_numpy()], counts)
    start_alike = np.maximum(lengths, window) == np.maximum(right_lengths, window)
    added = np.minimum(np.where(start_alike, own, lengths), window)
    return np.add.reduceat(added, firsts, dtype=np.int64)


def _cut(prompt: str, ending: str) -> tuple[str, str]:
    """Whitespace goes with the word after it, as tokenizers have it."""
    kept = prompt.rstrip()
    return kept, f"{prompt[len(kept) :]} {ending}"


def _choice(prompt: Narrow, whole: Narrow, tokenizer: Tokenizer, place: object) -> Choice:
    ending, specials = whole[len(prompt) :], tokenizer.specials
    has_bos = specials.bos in prompt[:1].tolist()
    opening = [specials.bos] * (specials.adds_bos and not has_bos) + [*tokenizer.adds_before]
    if not (opening or len(prompt)):
        opening = [specials.eos if specials.bos is None else specials.bos]
    if None in opening or not len(ending):
        empty = "choice" if len(prompt) else "context"
        raise InputError(f"{place}: the tokenizer makes no token of its {empty}. Fix the record.")
    return Choice(_joined([np.array(opening, np.int64), prompt, ending]), len(ending))


def _of_ending(choice: Choice, shares: Narrow, size: int) -> Ints:
    """Each token's bytes or characters. The scored ones own all the ending's, and no others."""
    after = np.cumsum(shares[::-1], dtype=np.int64)[: choice.targets - 1].clip(max=size)
    own = np.diff(after, prepend=0, append=size)[::-1]
    return np.pad(own, (len(choice.ids) - choice.targets, 0))


def _stored(question: Posed, choices: list[Choice]) -> dict[str, Any]:
    right, entries = choices[question.answer].ids, []
    for (ids, targets), (_, ending), text in zip(
        choices, question.pairs, question.options, strict=True
    ):
        both = min(len(ids), len(right))
        shared = int(np.argmax(np.append(ids[:both] != right[:both], True)))
        entries.append((shared, ids[shared:].tolist(), targets, len(ending), text))
    return {"answer": question.answer, "choices": entries}


def _facts(questions: Sequence[Posed], choices: list[list[Choice]]) -> dict[str, Any]:
    longest = [max(one.targets for one in own) for own in choices]
    return {
        "highest_id": max(int(one.ids.max()) for own in choices for one in own),
        "checksum": zlib.crc32(_joined(np.append(*one) for own in choices for one in own).data),
        "longest_choice": max(longest),
        "longest_choice_at": str(questions[int(np.argmax(longest))].place),
    }


def _each(values: Narrow, texts: Encoded) -> list[Narrow]:
    return np.split(values, np.cumsum(texts.lengths))[:-1]


def _joined(arrays: Iterator[Any] | Sequence[Any]) -> Ints:
    return np.concatenate([np.zeros(0, np.int64), *arrays])
