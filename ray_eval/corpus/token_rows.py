"""Reads a row of token ids as a trainer does: its documents, and which of their ids are scored."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields, token_fields
from ray_eval.corpus.encoded import bounds_of
from ray_eval.corpus.field_names import fold
from ray_eval.corpus.fields import Record
from ray_eval.spec.windows import Ints, Mask

IGNORED_LABEL = -100


class DocumentIds(NamedTuple):
    ids: Ints
    scored: Mask | None
    """None if the row does not say."""


def read_row(record: Record, tokens_field: str) -> list[DocumentIds]:
    """Returns a row's documents, without its padding. There is at least one."""
    ids = _read_ids(record, tokens_field)
    record = _own_fields(record, tokens_field)
    _check_other_fields(record)
    scored = _read_scored(record, ids)
    numberings = _read_numberings(record, ids)

    is_kept = np.ones(len(ids), bool)
    for name, numbers in numberings.items():
        if (np.diff(np.flatnonzero(numbers >= 0)) > 1).any():
            raise InputError(f"its {name} has padding between its ids. Pad only at the ends.")
        is_kept &= numbers >= 0
    kept = np.flatnonzero(is_kept)
    if not len(kept):
        return [DocumentIds(ids[:0], None)]

    start, end = kept[0], kept[-1] + 1
    bounds = {start, end, *_restarts(record, ids, start, end)}
    for numbers in numberings.values():
        bounds.update(np.flatnonzero(np.diff(numbers[start:end])) + start + 1)
    documents = [
        DocumentIds(ids[a:b], None if scored is None else scored[a:b])
        for a, b in itertools.pairwise(sorted(bounds))
    ]
    # Packers also pad with documents in which nothing is scored.
    while len(documents) > 1 and scored is not None and not np.any(documents[-1].scored):
        documents.pop()
    return documents


def _own_fields(record: Record, tokens_field: str) -> Record:
    """Returns the fields that go with these ids, under their usual names."""
    flat = fields.flattened(record)
    names, others = _namings(tuple(flat), tokens_field)
    # Names cannot settle whose a field is: `completion_tokens` may be a count, or some of the ids.
    theirs = {name for name, ids in others if _are_equally_long(flat[name], flat[ids])}
    plain = {name: record[name] for name in record if name not in names and name not in theirs}
    return plain | {
        usual: flat[name]
        for name, usual in names.items()
        if flat[name] is not None and name not in theirs
    }


@functools.lru_cache(64)
def _namings(
    columns: tuple[str, ...], tokens_field: str
) -> tuple[dict[str, str], list[tuple[str, str]]]:
    return (
        token_fields.named_like_ids(columns, tokens_field),
        token_fields.named_like_other_ids(columns, tokens_field),
    )


def _are_equally_long(marks: object, ids: object) -> bool:
    return isinstance(marks, list) and isinstance(ids, list) and len(marks) == len(ids)


def _read_scored(record: Record, ids: Ints) -> Mask | None:
    """Returns the ids that every mask keeps, or those that have a label."""
    masks = {}
    for name in token_fields.MASKS:
        values = _read_one_per_id(record, name, ids)
        if values is None:
            continue
        if not np.isin(values, (0, 1)).all():
            raise InputError(f"its {name} holds more than 0 and 1. Ids cannot be weighted.")
        masks[name] = values == 1

    labels = _read_one_per_id(record, "labels", ids)
    if labels is None:
        return np.logical_and.reduce(list(masks.values())) if masks else None
    scored: Mask = labels != IGNORED_LABEL
    if (labels != ids)[scored].any():
        raise InputError(
            f"its labels are neither its ids nor {IGNORED_LABEL}. Give labels that are not "
            "shifted, or score a text with --text-field."
        )
    for name, mask in masks.items():
        if (scored & ~mask).any():
            raise InputError(
                f"its labels score ids that its {name} leaves out, and TRL's versions differ on "
                "which of the two counts. Remove one of the fields."
            )
    return scored


def _read_numberings(record: Record, ids: Ints) -> dict[str, Ints]:
    """Returns the number of each id's document, or -1 for padding, by each field that says it."""
    numberings = {}
    mask = _read_one_per_id(record, "attention_mask", ids)
    if mask is not None:
        numberings["attention_mask"] = mask - 1
    for name in token_fields.NUMBERS:
        # A data set may use such a name for the row's own id.
        if isinstance(fields.get(record, name, None), list):
            numberings[name] = _one_per_id(_read_numbers(record, name), name, ids)
    for name, numbers in numberings.items():
        if (np.diff(numbers[numbers >= 0]) < 0).any():
            raise InputError(f"its {name} does not number its documents in order. Fix it.")

    for name in token_fields.LENGTHS + token_fields.BOUNDS:
        if not _has(record, name):
            continue
        values = _read_numbers(record, name)
        lengths = np.diff(values, prepend=0) if name in token_fields.BOUNDS else values
        is_in_range = ((lengths >= 0) & (lengths <= len(ids))).all()
        if not is_in_range or bounds_of(lengths)[-1] != len(ids):
            raise InputError(f"its {name} does not add up to its {len(ids):,} ids. Fix it.")
        numberings[name] = np.repeat(np.arange(len(lengths)), lengths)
    return numberings


def _restarts(record: Record, ids: Ints, start: int, end: int) -> Ints:
    """Returns the places between `start` and `end` at which the positions begin again."""
    # torchtune's positions may stall in a pack's padding, so its lengths come first.
    name = "position_ids" if _has(record, "position_ids", "seq_lens") else "input_pos"
    positions = _read_one_per_id(record, name, ids)
    if positions is None:
        return ids[:0]
    restarts = np.flatnonzero(np.diff(positions[start:end]) != 1) + start + 1
    if positions[restarts].any():
        raise InputError(f"its {name} jump. Count each document's positions up from 0.")
    return restarts


def _check_other_fields(record: Record) -> None:
    """Refuses a field that would change a trainer's loss, and cannot be followed here."""
    for name, value in record.items():
        if not isinstance(value, list):
            continue
        if fold(name) in token_fields.OTHER_INPUTS and any(value):
            raise InputError(
                f"it has {name}, and the model is given nothing but ids. Remove the field to "
                "score the ids alone."
            )
        if fold(name) == "mask" and _agrees_with_labels(record, value):
            continue
        if token_fields.is_unknown_mark(name) and set(map(str, value)) - {"1", "1.0", "True"}:
            raise InputError(
                f"it has {name}, which trainers read in different ways. Remove it, and give only "
                f"labels: the ids themselves, with {IGNORED_LABEL} for those that are not scored."
            )


def _agrees_with_labels(record: Record, mask: list[Any]) -> bool:
    """Says whether the ids with a label are marked alike. torchtune marks them 0, and others 1."""
    labels = fields.get(record, "labels", None)
    if not _are_equally_long(mask, labels):
        return False
    marks = [mark for mark, label in zip(mask, labels, strict=True) if label != IGNORED_LABEL]
    return all(mark == marks[0] for mark in marks)


def _has(record: Record, *names: str) -> bool:
    return any(fields.get(record, name, None) is not None for name in names)


def _read_ids(record: Record, name: str) -> Ints:
    ids = _whole_numbers(fields.get(record, name), {int})
    if ids is None:
        raise InputError(
            f"the field {name!r} is not a list of whole numbers. Fix the record, or name another "
            "field with --tokens-field."
        )
    return ids


def _read_numbers(record: Record, name: str) -> Ints:
    # Masks are also saved as true and false, or as 1.0 and 0.0.
    numbers = _whole_numbers(fields.get(record, name), {int, bool, float})
    if numbers is None:
        raise InputError(f"the field {name!r} is not a list of whole numbers. Fix or remove it.")
    return numbers


def _whole_numbers(value: Any, types: set[type]) -> Ints | None:
    if value is None:
        value = []
    if not isinstance(value, list) or not set(map(type, value)) <= types:
        return None
    try:
        numbers = np.array(value, np.int64)
    except (OverflowError, ValueError):
        return None
    return numbers if numbers.tolist() == value else None


def _read_one_per_id(record: Record, name: str, ids: Ints) -> Ints | None:
    if not _has(record, name):
        return None
    return _one_per_id(_read_numbers(record, name), name, ids)


def _one_per_id(values: Ints, name: str, ids: Ints) -> Ints:
    if len(values) != len(ids):
        raise InputError(
            f"it has {len(ids):,} ids, and {name} has {len(values):,}. Give one for each id."
        )
    return values
