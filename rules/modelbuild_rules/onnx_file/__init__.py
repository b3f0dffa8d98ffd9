"""Taking in ONNX models that were made elsewhere: what is behind the `onnx_file` rule."""
