"""Tokenizes with the vocabulary in a GGUF file, as llama.cpp does."""
