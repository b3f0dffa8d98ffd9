"""The processes that run steps."""
