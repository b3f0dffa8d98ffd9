"""Describes checkpoints, ONNX models and libraries as JSON values, and lays those out for a terminal."""
