"""Joins the kernels of a program into a library."""
