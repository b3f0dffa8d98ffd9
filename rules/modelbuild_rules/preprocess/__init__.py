"""Resizing, cropping and normalizing inside the graph: what is behind the `preprocess` rule."""
