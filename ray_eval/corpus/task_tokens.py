"""Tokenizes questions, cut between prompt and ending as lm-evaluation-harness cuts them."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_eval.core.errors import InputError
from ray_eval.corpus.encoded import Encoded, Narrow, bounds_of, narrowed
from ray_eval.corpus.prompts import RenderedQuestion
from ray_eval.corpus.task_chats import in_template
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.windows import Ints

_CHOICE = pa.struct(
    {
        "shared": pa.int32(),  # the number of first tokens that it shares with the right answer
        "rest": pa.list_(pa.int32()),
        "targets": pa.int32(),
        "chars": pa.int32(),
        "text": pa.string(),
    }
)
_QUESTION = pa.struct(
    {
        "answer": pa.int32(),
        "rights": pa.list_(pa.int32()),
        "count": pa.int32(),  # Any choices after so many only serve a metric.
        "asks_greedy": pa.bool_(),
        "choices": pa.list_(_CHOICE),
    }
)


class Choice(NamedTuple):
    ids: Ints
    """The prompt's ids, and then the ending's."""
    targets: int
    """The number of the ending's."""


class ChoiceFacts(NamedTuple):
    """The fields of a `Part` that the right answers alone do not give."""

    highest_id: int
    checksum: int
    longest_choice: int
    longest_choice_at: str


class EncodedQuestions(NamedTuple):
    right_answers: Encoded
    """Each prompt with its right answer, which alone is scored."""
    column: pa.Array
    """The choices of each question, as they are stored."""
    facts: ChoiceFacts


def encode_questions(
    questions: Sequence[RenderedQuestion], tokenizer: Tokenizer, is_chat: bool = False
) -> EncodedQuestions:
    if is_chat:
        assert tokenizer.chat_template
        questions = [in_template(question, tokenizer.chat_template) for question in questions]
    right_pairs = [_cut(question)[question.answer] for question in questions]
    if is_chat:  # A template's last line end has no bytes, so that any two can be compared.
        right_endings = [one.gap + one.pairs[one.answer][1] for one in questions]
    else:
        right_endings = [ending for _, ending in right_pairs]
    right_texts = [prompt + ending for prompt, ending in right_pairs]
    # Only the right answers need the slower encoding, which gives each token's bytes.
    encoded = tokenizer.encode(right_texts, parse_special_tokens=True)
    ids_of = dict(zip(right_texts, _by_text(encoded.ids, encoded), strict=True))
    other_texts = list(_texts_in(questions) - ids_of.keys())
    ids_of.update(zip(other_texts, tokenizer.ids_of(other_texts), strict=True))

    entries = []
    right_choices = []
    sizes = _by_text(encoded.bytes, encoded)
    chars = _by_text(encoded.chars, encoded)
    facts = ChoiceFacts(highest_id=0, checksum=0, longest_choice=0, longest_choice_at="")
    for number, question in enumerate(questions):
        pairs = _cut(question)
        prompts = [ids_of[prompt] for prompt, _ in pairs]
        endings = [ids_of[prompt + ending][len(ids_of[prompt]) :] for prompt, ending in pairs]
        if not all(map(len, endings)):  # One token covers the prompt's end and a whole choice.
            apart = tokenizer.encode([ending for _, ending in pairs], parse_special_tokens=True)
            endings = _by_text(apart.ids, apart)
            sizes[number] = _by_text(apart.bytes, apart)[question.answer]
            chars[number] = _by_text(apart.chars, apart)[question.answer]
        choices = [
            _choice(prompt, ending, tokenizer, question)
            for prompt, ending in zip(prompts, endings, strict=True)
        ]
        entries.append(_column_entry(question, choices))
        right_choices.append(choices[question.answer])
        facts = _with_choices(facts, choices, question.place)

    right_answers = _scoring_endings(right_choices, right_endings, sizes, chars)
    right_answers = replace(right_answers, fidelity=encoded.fidelity)
    return EncodedQuestions(right_answers, pa.array(entries, _QUESTION), facts)


def choices_of(entry: dict[str, Any], right_ids: Narrow) -> list[Choice]:
    """Rebuilds a question's choices from its entry in the column and its document's ids."""
    choices = []
    for choice in entry["choices"]:
        ids = np.concatenate([right_ids[: choice["shared"]], np.array(choice["rest"], np.int64)])
        choices.append(Choice(ids, choice["targets"]))
    return choices


def tokens_of_wrong_choices(questions: pa.ChunkedArray, window: int) -> Ints:
    """Returns, for each question, the tokens that its wrong choices add to the right one's.

    A choice shares its prompt with the right answer, unless the two are cut to `window` tokens at
    different places.
    """
    entries = questions.combine_chunks()
    counts = entries.field("choices").value_lengths().to_numpy()
    choices = entries.field("choices").flatten()
    unshared = choices.field("rest").value_lengths().to_numpy()
    lengths = choices.field("shared").to_numpy() + unshared

    firsts = bounds_of(counts)[:-1]
    right_lengths = np.repeat(lengths[firsts + entries.field("answer").to_numpy()], counts)
    start_alike = np.maximum(lengths, window) == np.maximum(right_lengths, window)
    added = np.minimum(np.where(start_alike, unshared, lengths), window)
    return np.add.reduceat(added, firsts, dtype=np.int64)


def _cut(question: RenderedQuestion) -> list[tuple[str, str]]:
    """Moves a prompt's last whitespace to the ending, since it goes into the next word's token."""
    pairs = []
    for prompt, ending in question.pairs:
        kept = prompt.rstrip()
        pairs.append((kept, prompt[len(kept) :] + question.gap + ending))
    return pairs


def _texts_in(questions: Sequence[RenderedQuestion]) -> set[str]:
    texts = set()
    for question in questions:
        for prompt, ending in _cut(question):
            texts.add(prompt)
            texts.add(prompt + ending)
    return texts


def _choice(
    prompt: Narrow, ending: Narrow, tokenizer: Tokenizer, question: RenderedQuestion
) -> Choice:
    """Joins the ids of a prompt and its ending, after the tokens that open a text."""
    specials = tokenizer.specials
    opening: list[int | None] = list(tokenizer.adds_before)
    if specials.adds_bos and specials.bos not in prompt[:1].tolist():
        opening.insert(0, specials.bos)
    if not opening and len(prompt) == 0:
        opening = [specials.eos if specials.bos is None else specials.bos]
    if None in opening or len(ending) == 0:
        empty = "choice" if len(prompt) else "context"
        raise InputError(
            f"{question.place}: the tokenizer makes no token of its {empty}. Fix the record."
        )
    return Choice(np.concatenate([np.array(opening, np.int64), prompt, ending]), len(ending))


def _column_entry(question: RenderedQuestion, choices: list[Choice]) -> dict[str, Any]:
    right_ids = choices[question.answer].ids
    entries = []
    for choice, (_, ending), text in zip_longest(choices, question.pairs, question.options):
        length = min(len(choice.ids), len(right_ids))
        differences = np.flatnonzero(choice.ids[:length] != right_ids[:length])
        shared = int(differences[0]) if len(differences) else length
        entries.append((shared, choice.ids[shared:].tolist(), choice.targets, len(ending), text))
    return {
        "answer": question.answer,
        "rights": question.rights,
        "count": len(question.options),
        "asks_greedy": bool(question.rubric and question.rubric.asks_greedy),
        "choices": entries,
    }


def _with_choices(facts: ChoiceFacts, choices: list[Choice], place: object) -> ChoiceFacts:
    highest_id, checksum, longest, longest_at = facts
    for choice in choices:
        highest_id = max(highest_id, int(choice.ids.max()))
        checksum = zlib.crc32(choice.ids.data, checksum)
        checksum = zlib.crc32(choice.targets.to_bytes(8, "little"), checksum)
        if choice.targets > longest:
            longest = choice.targets
            longest_at = str(place)
    return ChoiceFacts(highest_id, checksum, longest, longest_at)


def _scoring_endings(
    choices: list[Choice], endings: list[str], all_sizes: list[Narrow], all_chars: list[Narrow]
) -> Encoded:
    """Returns the choices' tokens, of which the endings' are scored and own all that is counted."""
    sizes = []
    chars = []
    scored = []
    for choice, ending, text_sizes, text_chars in zip(
        choices, endings, all_sizes, all_chars, strict=True
    ):
        sizes.append(_shares_of_ending(choice, text_sizes, len(ending.encode())))
        chars.append(_shares_of_ending(choice, text_chars, len(ending)))
        scored.append(np.arange(len(choice.ids)) >= len(choice.ids) - choice.targets)
    return Encoded(
        lengths=np.array([len(choice.ids) for choice in choices], np.int64),
        ids=_concatenate(choice.ids for choice in choices).astype(np.int32),
        bytes=narrowed(_concatenate(sizes)),
        chars=narrowed(_concatenate(chars)),
        scored=_concatenate(scored).astype(bool),
    )


def _shares_of_ending(choice: Choice, text_shares: Narrow, ending_size: int) -> Ints:
    """Returns each token's bytes or characters. The scored ones own exactly the ending's."""
    from_the_end = np.cumsum(text_shares[::-1], dtype=np.int64)[: choice.targets - 1]
    bounds = np.concatenate([[0], np.minimum(from_the_end, ending_size), [ending_size]])
    shares = np.zeros(len(choice.ids), np.int64)
    shares[-choice.targets :] = np.diff(bounds)[::-1]
    return shares


def _by_text(values: Narrow, encoded: Encoded) -> list[Narrow]:
    return np.split(values, np.cumsum(encoded.lengths))[:-1]


def _concatenate(arrays: Iterable[Any]) -> Ints:
    """Concatenates arrays, even if there are none."""
    return np.concatenate([np.zeros(0, np.int64), *arrays])
