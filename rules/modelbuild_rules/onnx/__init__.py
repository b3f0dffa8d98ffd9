"""From a PyTorch model and its weights to an ONNX graph: what is behind the `onnx` rule."""
