"""Writes each kind of kernel as CUDA C++, in terms of the templates in `../cuda`."""
