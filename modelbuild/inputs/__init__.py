"""Reads the state of the world that keys depend on: the workspace, files, packages and variables."""
