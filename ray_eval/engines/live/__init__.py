"""A module that a training loop holds, scored where it lies."""
