"""Tries the engines on this machine against a plain pass. It needs no Ray."""
