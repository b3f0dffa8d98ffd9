"""Writes each kind of scheduled kernel as tiled, vectorized, parallel TIR."""
