"""What is behind `modelbuild bench`."""
