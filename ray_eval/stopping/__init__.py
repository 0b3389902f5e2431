"""Rules for ending an evaluation on a sample of its documents. `base.py` has the interface."""
