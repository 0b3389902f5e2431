"""Says when one part of a chat's turns is broken. See docs/corpora.md.

The mean over a long answer hides its few other tokens, so each part is judged alone too. Those few
are noisy, so only a gross rise counts.
"""

from ray_eval.corpus.segments import EMITTED_PARTS, TurnPart
from ray_eval.store.records import Result

# Rounding a small model to 4 bits moved its ends of turn by 3 times, and its tool calls by 1.4.
GROSS_RATIOS = dict.fromkeys(EMITTED_PARTS, 5.0) | {TurnPart.TOOL_CALL: 1.5}
"""A part is broken if its perplexity is surely more than so many times what it was."""

PART_DOMAINS = {part: f"({part.label.replace('_', ' ')})" for part in EMITTED_PARTS}
"""What stands for a part in the `domain` of a gate's check or of a change."""

OF_TEXT = ("bytes", "bpb", "reference_bpb", "bpb_delta", "bpb_delta_low", "bpb_delta_high")
"""The paired measures that leave out the parts without bytes."""


def is_part(domain: str | None) -> bool:
    return domain in PART_DOMAINS.values()


def part_losses(result: Result) -> dict[str | None, float]:
    """Returns the mean loss on each part that it has, by the part's `domain`."""
    losses = {name: getattr(result.emitted, f"{p.label}_loss") for p, name in PART_DOMAINS.items()}
    return {name: loss for name, loss in losses.items() if loss is not None}
