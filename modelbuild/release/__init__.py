"""What stands behind a release: the lock file, provenance, `reproduce`, and what a change affects."""
