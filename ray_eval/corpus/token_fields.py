"""Names the fields that trainers keep beside a row's token ids, by what they do to its loss."""

from collections.abc import Collection, Mapping

MASKS = ("completion_mask", "assistant_masks", "label_mask", "loss_weights")
"""One for each id that is scored, and zero for the others."""
LENGTHS = ("seq_lengths", "doc_lens")
"""The length of each document in a packed row."""
BOUNDS = ("cu_seq_lens_q", "cu_seqlens")
"""Where each of those documents starts, and where the last one ends."""
NUMBERS = ("sequence_id", "seq_idx")
"""The number of each id's document, which is negative for padding."""
TEXTS = ("text", "prompt", "completion", "messages", "conversations", "instruction", "output")
"""What the ids may have been made of."""
OTHER_INPUTS = ("token_type_ids", "decoder_input_ids", "pixel_values", "images", "videos", "audios")
"""What a trainer would give to the model with the ids."""

_MARKS = (*MASKS, *LENGTHS, *BOUNDS, *NUMBERS, "labels", "position_ids")
_OTHER_LABELS = ("shift_labels", "label_ids")
_HARMLESS_MASKS = ("attention_mask", "special_tokens_mask")


def folded(name: str) -> str:
    return name.strip().casefold()


def is_unknown_mark(name: str) -> bool:
    """Says whether a field seems to choose the scored ids, in a way that depends on the trainer."""
    name = folded(name)
    is_mask = name.endswith(("_mask", "_masks")) and name not in (*MASKS, *_HARMLESS_MASKS)
    return is_mask or name in _OTHER_LABELS


def beside_ids(columns: Collection[str]) -> list[str]:
    """Returns the fields that are read with the ids."""
    unknown = filter(is_unknown_mark, columns)
    return [*_MARKS, "attention_mask", *TEXTS, *OTHER_INPUTS, *unknown]


def mark_ids(names: Collection[str]) -> bool:
    """Says whether a record marks which of its ids are scored, or where its documents end.

    Its text cannot tell that. Given a record's names alone, this says whether it might.
    """
    if "input_ids" not in map(folded, names):
        return False
    if not isinstance(names, Mapping):
        return True
    record = {folded(name): value for name, value in names.items()}
    ids = record["input_ids"]
    if isinstance(ids, str):  # A CSV file's lists are not read, but nor are they passed over.
        return any(str(record.get(name)).startswith("[") for name in _MARKS)
    if not isinstance(ids, list):
        return False
    for name, value in record.items():
        is_list = isinstance(value, list)
        if name == "labels":  # A classifier's labels have that name too.
            is_mark = is_list and len(value) == len(ids)
        elif name == "attention_mask":
            is_mark = is_list and 2 in value
        else:
            is_mark = is_list and (name in _MARKS or is_unknown_mark(name))
        if is_mark:
            return True
    return False
