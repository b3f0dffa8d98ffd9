"""The `tvm_library` rule: compiling, linking and checking a library."""
