"""From a float ONNX graph to an int8 one: what is behind the `quantize` rule."""
