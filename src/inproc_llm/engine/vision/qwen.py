"""Qwen3-VL and Qwen3.5: an image keeps its shape, and positions follow its rows and columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InvalidRequestError
from ..types import ImageRules
from .family import INDEX_DTYPES, PIXEL_DTYPES, Family, ImageLayout, Inputs, take, token_text

_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class Qwen(Family):
    parts = ("visual",)
    processor_class = "Qwen2VLImageProcessorPil"
    options = ("size", *_LIMITS)

    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self.marker = token_text(config, tokenizer, "image_token_id")
        # Qwen3.5's configs have this field too, and its code ignores it.
        has_deepstack = config.model_type.startswith("qwen3_vl")
        levels = 1 + (len(config.vision_config.deepstack_visual_indexes) if has_deepstack else 0)
        self.rules = ImageRules(config.image_token_id, levels, has_grid=True)

    def processor_settings(
        self, stored: Mapping[str, Any], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Each limit has two names. The user's counts, under whichever the model has its own."""
        size: dict[str, int] = {}
        for settings in (stored, given):
            size |= settings.get("size") or {}
            for name, edge in _LIMITS.items():
                if (limit := size.pop(name, None)) is not None or name in settings:
                    size[edge] = settings.get(name, limit)
        rest = {name: value for name, value in {**stored, **given}.items() if name not in _LIMITS}
        return rest | {"size": size} if size else rest

    def layout(self, processor: Any, width: int, height: int) -> ImageLayout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = processor.patch_size * processor.merge_size, processor.size
        height, width = smart_resize(height, width, side, size.shortest_edge, size.longest_edge)
        return self._layout(height // side, width // side)

    def process(self, processor: Any, image: Any) -> dict[str, Tensor]:
        return dict(processor(image, return_tensors="pt"))

    def check_inputs(self, inputs: Inputs) -> ImageLayout:
        config = self.config.vision_config
        merge = config.spatial_merge_size
        frames, height, width = grid = take(inputs, "image_grid_thw", INDEX_DTYPES, 1, 3)[
            0
        ].tolist()
        if frames != 1 or min(height, width) < 1 or height % merge or width % merge:
            raise InvalidRequestError(
                f"The image's image_grid_thw is {grid}, but this model takes one frame, whose "
                f"sides are multiples of {merge}."
            )
        patch = config.in_channels * config.temporal_patch_size * config.patch_size**2
        take(inputs, "pixel_values", PIXEL_DTYPES, height * width, patch)
        return self._layout(height // merge, width // merge)

    def build(self, config: Any) -> tuple[nn.Module, ...]:
        from transformers import AutoModel

        return (AutoModel.from_config(config.vision_config),)

    def run(self, tower: nn.ModuleDict, inputs: Inputs) -> Tensor:
        made = tower["visual"](inputs["pixel_values"], inputs["image_grid_thw"].long())
        return torch.stack([made.pooler_output, *getattr(made, "deepstack_features", ())])

    def _layout(self, rows: int, columns: int) -> ImageLayout:
        return ImageLayout(self.marker * (rows * columns), rows * columns, (rows, columns))
