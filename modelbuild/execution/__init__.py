"""Runs steps: `executors` choose where, `workers` do it, and `protocol` is what passes between them."""
