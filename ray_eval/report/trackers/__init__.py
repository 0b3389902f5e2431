"""Results as curves in TensorBoard, Weights & Biases and MLflow."""
