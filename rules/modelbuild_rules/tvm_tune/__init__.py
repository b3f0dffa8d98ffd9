"""The `tvm_tune` rule: measured schedules, the store that keeps them, and the boards that time them."""
