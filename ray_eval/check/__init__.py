"""Tries the engines on this machine against a plain Transformers pass. It needs no Ray."""
