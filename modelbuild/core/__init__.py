"""The data that flows through the engine: labels, digests, steps, plans, rules and errors. No I/O."""
