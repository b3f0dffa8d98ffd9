"""Finds what the user's code depends on while it runs.

The `recorder` turns what the code does into observations. It hears of files from `system.tracing`, and of
what only Python knows from `hooks`, which also report Python's own files where tracing is forbidden.
"""
