"""What the engine needs of the operating system: atomic writes, locks, journals and processes."""
