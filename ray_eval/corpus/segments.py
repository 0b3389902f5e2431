"""The parts of an assistant's turn, and the segments that a document's text is cut into."""

from enum import IntEnum
from typing import NamedTuple


class TurnPart(IntEnum):
    """A token that reaches into several parts belongs to the last of them in this order."""

    PROMPT = 0
    """What the model is given, which is not scored."""
    MARKUP = 1
    """What a template has the assistant write round the other parts, such as `<think>`."""
    TOOL_CALL = 2
    END_OF_TURN = 3
    REASONING = 4
    CONTENT = 5

    @property
    def is_text(self) -> bool:
        return self in TEXT_PARTS

    @property
    def label(self) -> str:
        return self.name.lower()


TEXT_PARTS = (TurnPart.CONTENT, TurnPart.REASONING)
"""The parts that are the same under every template. Only they have bytes, characters and words."""
EMITTED_PARTS = (*TEXT_PARTS, TurnPart.TOOL_CALL, TurnPart.END_OF_TURN, TurnPart.MARKUP)
"""The parts that are scored, in the order of reports."""


class Segment(NamedTuple):
    text: str
    part: TurnPart
