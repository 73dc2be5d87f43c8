"""Thousands of mixed requests and injected faults against one engine with a small cache."""
