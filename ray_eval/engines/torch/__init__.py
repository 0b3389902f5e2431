"""The engine for any Transformers causal model."""
