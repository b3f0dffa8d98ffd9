"""What it takes to link and run code for any device: zig, TVM's runtime, a C loader and an emulator."""
