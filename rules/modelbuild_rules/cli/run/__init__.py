"""What is behind `modelbuild run`."""
