"""What the rules that compile, tune and ship libraries have in common."""
