"""Converters from ONNX to Relax, by family. Each registers itself with `converts`."""
