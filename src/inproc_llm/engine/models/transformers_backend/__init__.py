"""Runs transformers' own modelling code on our matrices and our paged attention.

Importing this package imports that code, which is slow, so the loader does it on first need.
"""

from .meta_model import MetaModel
from .model import TransformersModel

__all__ = ["MetaModel", "TransformersModel"]
