"""A model as kernels that read and write strided views of flat buffers."""
