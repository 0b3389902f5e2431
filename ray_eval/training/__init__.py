"""Evaluation inside a training loop: the Evaluator, and callbacks over it."""
