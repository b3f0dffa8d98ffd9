"""Reads the containers that checkpoints come in, as data: without torch, and without running their code."""
