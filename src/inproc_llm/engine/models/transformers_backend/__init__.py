"""Runs transformers' own modelling code on our matrices and our paged attention.

Importing this package imports that code, which is slow, so the loader does it on first need.
"""

from .meta_model import Skeleton
from .model import Adapter

__all__ = ["Adapter", "Skeleton"]
