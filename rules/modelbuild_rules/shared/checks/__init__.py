"""Comparing an artifact with the stage before it: samples, a reference, tolerances and a verdict."""
