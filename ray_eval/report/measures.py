"""What a comparison's measures are called, and how each is written."""

from collections.abc import Callable

from ray_eval.report.blocks import number, percent
from ray_eval.report.tasks import points


def small(value: float) -> str:
    return f"{value:.4g}" if value >= 0.001 or not value else f"{value:.2e}"


MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "acc_delta": ("accuracy change", points),
    "acc_norm_delta": ("normalized accuracy change", points),
    "answer_share_delta": ("answer share change", points),
    "ppl_ratio": ("ppl ratio", lambda value: number(value, 4)),
    "ppl_delta": ("ppl change", lambda value: number(value, 3, "+")),
    "bpb_delta": ("bits/byte change", lambda value: number(value, 5, "+")),
    "kld": ("KLD", small),
    "top1_agreement": ("top-1 agreement", percent),
    "rms_dp": ("RMS Δp", percent),
    "confident_flip_rate": ("flips where 90% sure", percent),
}
