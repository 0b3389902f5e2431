"""The engine that has vLLM run the model."""
