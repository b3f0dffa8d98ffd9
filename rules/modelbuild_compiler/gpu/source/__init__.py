"""The source form of a CUDA library: the operators and schedule rules of TVM, run by its virtual machine."""
