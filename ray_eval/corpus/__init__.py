"""Turns files into documents, documents into tokens, and tokens into shards of windows."""
