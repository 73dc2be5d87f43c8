"""Benchmarks. `python -m benchmarks --help` lists the main ones; docs/performance.md, the rest."""
