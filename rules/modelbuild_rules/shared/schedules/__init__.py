"""Tuned schedules as they are stored: `tvm_tune` writes them, and `tvm_library` applies them."""
