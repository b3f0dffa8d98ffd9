"""What a bundle holds unless it is standalone: TVM's runtime, and a C loader that goes through it."""
