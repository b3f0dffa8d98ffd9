"""Libraries for NVIDIA GPUs.

`library` writes the kernels that a CPU would run as CUDA C++, which NVRTC compiles. `source` is the form that
needs no NVRTC. Importing this package, or `nvrtc`, does not import TVM.
"""
