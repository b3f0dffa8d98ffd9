"""Measuring a model's kernels where they run, and what this machine could do at best."""
