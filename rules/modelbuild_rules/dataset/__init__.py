"""Reading samples from arrays, images and loaders: what is behind the `dataset` rule."""
