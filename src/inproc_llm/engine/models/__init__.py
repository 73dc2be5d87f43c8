"""Model definitions, and loading their weights."""
