"""A model's confidence against the truth, and the spread of its losses. See docs/explaining.md."""

from ray_eval.measures.confidence.measure import Confidence

__all__ = ["Confidence"]
