"""How far a candidate's whole distribution is from a reference's, token by token."""

from ray_eval.measures.divergence.measure import Divergence, ReferenceStates

__all__ = ["Divergence", "ReferenceStates"]
