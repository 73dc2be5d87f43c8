"""From a hub id, a folder or a transformers model to a `Model` with its weights."""
