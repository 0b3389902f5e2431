"""Engines turn windows of token ids into log-probs, and know nothing of text, files or Ray."""
