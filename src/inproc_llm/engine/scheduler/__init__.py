"""Decides which tokens each step runs, and owns the page tables. It does not import torch."""
