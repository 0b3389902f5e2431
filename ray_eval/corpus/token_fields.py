"""Names the fields that trainers keep beside a row's token ids, by what they do to its loss."""

from collections.abc import Collection, Mapping

from ray_eval.corpus.field_names import MEDIA_FIELDS, fold

MASKS = ("completion_mask", "assistant_masks", "label_mask", "loss_weights")
"""One for each id that is scored, and zero for the others."""
LENGTHS = ("seq_lengths", "seq_lens", "doc_lens")
"""The length of each document in a packed row."""
BOUNDS = ("cu_seq_lens_q", "cu_seqlens")
"""Where each of those documents starts, and where the last one ends."""
NUMBERS = ("sequence_id", "seq_idx")
"""The number of each id's document, which is negative for padding."""
TEXTS = ("text", "prompt", "completion", "messages", "conversations", "instruction", "output")
"""What the ids may have been made of."""
OTHER_INPUTS = ("token_type_ids", "decoder_input_ids", "pixel_values", *MEDIA_FIELDS)
"""What a trainer would give to the model with the ids."""

_MARKS = (*MASKS, *LENGTHS, *BOUNDS, *NUMBERS, "labels", "position_ids", "input_pos")
_UNKNOWN_MARKS = ("mask", "shift_labels", "label_ids")
_KNOWN_MASKS = (*MASKS, "attention_mask", "special_tokens_mask")
_NAMES_OF_IDS = ("input_ids", "token_ids", "ids", "tokens")

Affixes = tuple[str, str]
"""What stands before and after a usual name."""


def is_unknown_mark(name: str) -> bool:
    """Says whether a field seems to choose the scored ids, in a way that depends on the trainer."""
    name = fold(name)
    is_mask = name.endswith(("_mask", "_masks")) and name not in _KNOWN_MASKS
    return is_mask or name in _UNKNOWN_MARKS


def beside_ids(columns: Collection[str], tokens_field: str) -> list[str]:
    """Returns the fields that are read with the ids."""
    usual = [*filter(_is_read, columns), *TEXTS]
    other_ids = [ids for _, ids in named_like_other_ids(columns, tokens_field)]
    return [*usual, *named_like_ids(columns, tokens_field), *other_ids]


def named_like_ids(columns: Collection[str], tokens_field: str) -> dict[str, str]:
    """Returns the usual names of the fields that have the same prefix and suffix as the ids.

    `row.labels` goes with `row.ids`, and `chosen_labels` with `chosen_input_ids`. Where two
    fields would get one name, the one that is more like the ids comes last.
    """
    ids = fold(tokens_field)
    names: dict[str, str] = {}
    for affixes in (ids[: ids.rfind(".") + 1], ""), _affixes(ids):
        if affixes and any(affixes):
            names |= _named_with(affixes, columns)
    return names


def named_like_other_ids(columns: Collection[str], tokens_field: str) -> list[tuple[str, str]]:
    """Returns each field that is named more like other ids of the row, with the name of those."""
    own = _affixes(tokens_field) or ("", "")
    pairs = []
    for other in columns:
        affixes = _affixes(other)
        # A bare `ids` or `tokens` is as likely to be the row's name, or a count.
        if affixes and fold(other).rpartition(".")[2] not in ("ids", "tokens"):
            # Lengths are checked by their sum, and a `target_mask` may choose among any ids.
            pairs += [
                (name, other)
                for name, usual in _named_with(affixes, columns).items()
                if usual not in (*LENGTHS, *BOUNDS, "mask")
                and _likeness(name, affixes) > _likeness(name, own)
            ]
    return pairs


def may_mark_ids(columns: Collection[str]) -> bool:
    return "input_ids" in map(fold, columns) and any(map(_is_mark, columns))


def marks_ids(record: Mapping[str, object]) -> bool:
    """Says whether a record marks its scored ids or its documents' ends, as its text cannot."""
    values = {fold(name): value for name, value in record.items()}
    ids = values.get("input_ids")
    marks = {name: value for name, value in values.items() if _is_mark(name)}
    if isinstance(ids, str):  # A CSV file's lists are not read, but nor are they passed over.
        return any(str(value).startswith("[") for value in marks.values())
    if not isinstance(ids, list):
        return False
    # A classifier's labels have that name too.
    return any(
        isinstance(value, list) and (name != "labels" or len(value) == len(ids))
        for name, value in marks.items()
    )


def _is_mark(name: str) -> bool:
    return fold(name) in _MARKS or is_unknown_mark(name)


def _is_read(name: str) -> bool:
    return _is_mark(name) or fold(name) in ("attention_mask", *OTHER_INPUTS)


def _affixes(ids: str) -> Affixes | None:
    for usual in _NAMES_OF_IDS:
        before, found, after = fold(ids).rpartition(usual)
        if found and after[:1] in ("", "_"):
            return before, after
    return None


def _named_with(affixes: Affixes, columns: Collection[str]) -> dict[str, str]:
    before, after = affixes
    names = {}
    for name in columns:
        rest = fold(name).removeprefix(before).removesuffix(after)
        if rest == "mask" and fold(name).endswith(_KNOWN_MASKS):
            continue  # `completion_mask` keeps its meaning beside `completion_ids`.
        if _is_read(rest) and fold(name) == before + rest + after:
            names[name] = rest
    return names


def _likeness(name: str, affixes: Affixes) -> int:
    before, after = affixes
    has_both = fold(name).startswith(before) and fold(name).endswith(after)
    return len(before + after) if has_both else -1
