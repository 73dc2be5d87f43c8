"""What a model makes of an image: its placeholders, the tower's inputs, and the vectors."""

from __future__ import annotations

from .family import Family, ImageLayout
from .gemma import Gemma3, Gemma4, Gemma4Unified
from .idefics import Idefics3, SmolVlm
from .qwen import Qwen
from .vision import Vision

__all__ = ["FAMILIES", "ImageLayout", "Vision"]

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics3,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "qwen3_vl": Qwen,
    "qwen3_vl_moe": Qwen,
    "smolvlm": SmolVlm,
}
"""By the config's `model_type`."""
