"""Idefics3 and SmolVLM: an image is cut into square tiles, and a small copy of it comes last."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InvalidRequestError
from ..types import ImageRules
from .family import INDEX_DTYPES, PIXEL_DTYPES, Family, ImageLayout, Inputs, blank, take, token_text

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
# One tile's activations stay in a CPU's caches. A GPU needs more to be kept busy.
_TILES_AT_ONCE = {"cpu": 1}
_TILES_ON_A_GPU = 17


class Idefics3(Family):
    parts = ("vision_model", "connector")
    processor_class = "Idefics3ImageProcessorPil"
    options = ("do_image_splitting", "do_resize", "max_image_size", "size")

    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self.marker = token_text(config, tokenizer, "image_token_id")
        self.rules = ImageRules(config.image_token_id)

    def layout(self, processor: Any, width: int, height: int) -> ImageLayout:
        from transformers.models.idefics3.image_processing_pil_idefics3 import (
            get_resize_output_image_size,
        )

        side, size = processor.max_image_size["longest_edge"], processor.size
        if not processor.do_image_splitting:
            return self._layout(0, 0, side)
        if processor.do_resize and size.longest_edge:
            height, width = get_resize_output_image_size(blank(width, height), size.longest_edge)
        elif processor.do_resize:
            height, width = size.height, size.width
        # The processor stretches the longer side to whole tiles first, and the other with it. Its
        # `get_number_of_image_patches` leaves that out, and so can count a tile too few.
        ratio = width / height
        if width >= height:
            columns = math.ceil(width / side)
            rows = math.ceil(int(columns * side / ratio) / side)
        else:
            rows = math.ceil(height / side)
            columns = math.ceil(int(rows * side * ratio) / side)
        if rows * columns == 1:
            rows = columns = 0
        return self._layout(rows, columns, side)

    def process(self, processor: Any, image: Any) -> dict[str, Tensor]:
        # One image's tiles are all of one size, so they need no padding and no mask.
        made = processor(image, do_pad=False, return_row_col_info=True, return_tensors="pt")
        return {name: torch.as_tensor(made[name]) for name in ("pixel_values", "rows", "cols")}

    def check_inputs(self, inputs: Inputs) -> ImageLayout:
        rows, columns = (int(take(inputs, name, INDEX_DTYPES, 1, 1)) for name in ("rows", "cols"))
        if min(rows, columns) <= 0 and (rows, columns) != (0, 0):
            raise InvalidRequestError(f"An image cannot have {rows} by {columns} tiles.")
        shape = (1, rows * columns + 1, self.config.vision_config.num_channels)
        side = take(inputs, "pixel_values", PIXEL_DTYPES, *shape, None, None).shape[-1]
        take(inputs, "pixel_values", PIXEL_DTYPES, *shape, side, side)
        return self._layout(rows, columns, side)

    def build(self, config: Any) -> tuple[nn.Module, ...]:
        from transformers.models.idefics3 import modeling_idefics3 as code

        return code.Idefics3VisionTransformer(config.vision_config), code.Idefics3Connector(config)

    def run(self, tower: nn.ModuleDict, inputs: Inputs) -> Tensor:
        tiles = inputs["pixel_values"][0].to(next(tower.parameters()).dtype)
        vectors = [
            tower["connector"](tower["vision_model"](some).last_hidden_state)
            for some in tiles.split(_TILES_AT_ONCE.get(tiles.device.type, _TILES_ON_A_GPU))
        ]
        return torch.cat(vectors).flatten(0, 1)[None]

    def _layout(self, rows: int, columns: int, side: int) -> ImageLayout:
        patch, scale = self.config.vision_config.patch_size, self.config.scale_factor
        across, rest = divmod(side // patch, scale)
        if rest or across < 1:
            raise InvalidRequestError(
                f"A tile of {side} pixels does not suit this model, whose vectors each cover "
                f"{patch * scale}."
            )
        run = self.marker * across**2
        lines = [
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns))
            for row in range(rows)
        ]
        tiles = "\n".join([*lines, "\n"]) if lines else ""
        text = f"{tiles}{_AROUND}{_WHOLE}{run}{_AROUND}"
        return ImageLayout(text, (rows * columns + 1) * across**2)


class SmolVlm(Idefics3):
    processor_class = "SmolVLMImageProcessorPil"

    def build(self, config: Any) -> tuple[nn.Module, ...]:
        from transformers.models.smolvlm import modeling_smolvlm as code

        return code.SmolVLMVisionTransformer(config.vision_config), code.SmolVLMConnector(config)
