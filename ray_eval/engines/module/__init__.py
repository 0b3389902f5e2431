"""The engine for a user's own torch module."""
