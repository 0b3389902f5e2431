"""Logs results as curves to TensorBoard, Weights & Biases and MLflow."""
