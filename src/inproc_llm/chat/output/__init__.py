"""A sample's output: constraining it while it is written, and parsing it."""
