"""A model's confidence against the truth, and the spread of its losses. See docs/explaining.md."""
