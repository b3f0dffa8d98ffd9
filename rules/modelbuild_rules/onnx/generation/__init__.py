"""`task = "generate"`: one step of a `transformers` model, with its key and value caches."""
