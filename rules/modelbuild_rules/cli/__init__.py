"""The commands that know about models."""
