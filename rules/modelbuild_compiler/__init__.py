"""Compiles ONNX models to scheduled TVM libraries. Not public API.

A model goes through `frontend`, `ir`, `lowering`, `schedule`, `codegen` and `emit`; for a GPU, through `gpu`.
A stage imports only earlier ones, and `target`, which knows the processors.
"""
