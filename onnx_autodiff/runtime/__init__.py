"""Running step models on stock onnxruntime."""
