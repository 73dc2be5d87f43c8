"""Gemma 3, which scales every image to a square, and Gemma 4, which keeps its shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...errors import InvalidRequestError
from ..types import ImageRules
from .family import INDEX_DTYPES, PIXEL_DTYPES, Family, ImageLayout, Inputs, blank, take, token_text

# transformers has these in the processor that wraps the image processor.
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_CHANNELS = 3


def _tokens(config: Any, tokenizer: Any) -> list[str]:
    """Those that begin an image, stand for its vectors, and end it."""
    return [token_text(config, tokenizer, f"{kind}_token_id") for kind in ("boi", "image", "eoi")]


class Gemma3(Family):
    parts = ("vision_tower", "multi_modal_projector")
    renamings: ClassVar[Mapping[str, str]] = {"vision_tower.vision_model.": "vision_tower."}
    processor_class = "Gemma3ImageProcessorPil"
    options = ("do_pan_and_scan", *_PAN_AND_SCAN)

    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self.marker, placeholder, end = _tokens(config, tokenizer)
        self._view = f"\n\n{self.marker}{placeholder * config.mm_tokens_per_image}{end}\n\n"
        self.rules = ImageRules(config.image_token_id, two_way="all")

    def processor_settings(
        self, stored: Mapping[str, Any], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        return {**_PAN_AND_SCAN, **stored, **given}

    def layout(self, processor: Any, width: int, height: int) -> ImageLayout:
        if not processor.do_pan_and_scan:
            return self._layout(0)
        limits = {name: getattr(processor, name) for name in _PAN_AND_SCAN}
        return self._layout(len(processor.pan_and_scan(blank(width, height), **limits)))

    def process(self, processor: Any, image: Any) -> dict[str, Tensor]:
        return {"pixel_values": processor(image, return_tensors="pt")["pixel_values"]}

    def check_inputs(self, inputs: Inputs) -> ImageLayout:
        side = self.config.vision_config.image_size
        views = take(inputs, "pixel_values", PIXEL_DTYPES, None, _CHANNELS, side, side)
        return self._layout(len(views) - 1)

    def build(self, config: Any) -> tuple[nn.Module, ...]:
        from transformers import AutoModel
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        return AutoModel.from_config(config.vision_config), Gemma3MultiModalProjector(config)

    def run(self, tower: nn.ModuleDict, inputs: Inputs) -> Tensor:
        vectors = [
            tower["multi_modal_projector"](tower["vision_tower"](view).last_hidden_state)
            for view in inputs["pixel_values"].split(1)
        ]
        return torch.cat(vectors, dim=1)

    def _layout(self, crops: int) -> ImageLayout:
        text = self._view
        if crops:  # The words that the model was trained with.
            text = (
                f"Here is the original image {text} and here are some crops to help you see better "
                + " ".join([text] * crops)
            )
        return ImageLayout(text, (1 + crops) * self.config.mm_tokens_per_image)


class Gemma4(Family):
    parts: ClassVar[tuple[str, ...]] = ("vision_tower", "embed_vision")
    processor_class = "Gemma4ImageProcessorPil"
    options = ("max_soft_tokens",)

    def __init__(self, config: Any, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._begin, self.marker, self._end = _tokens(config, tokenizer)
        is_two_way = config.text_config.use_bidirectional_attention == "vision"
        self.rules = ImageRules(config.image_token_id, two_way="sliding" if is_two_way else "none")

    def layout(self, processor: Any, width: int, height: int) -> ImageLayout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import (
            get_aspect_ratio_preserving_size,
        )

        patch, pool = processor.patch_size, processor.pooling_kernel_size
        patches = processor.max_soft_tokens * pool**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch, patches, pool)
        return self._layout(height * width // (patch * pool) ** 2)

    def process(self, processor: Any, image: Any) -> dict[str, Tensor]:
        made = processor(image, return_tensors="pt")
        return {name: made[name] for name in ("pixel_values", "image_position_ids")}

    def check_inputs(self, inputs: Inputs) -> ImageLayout:
        patch, pool, longest = self._patches()
        positions = take(inputs, "image_position_ids", INDEX_DTYPES, 1, None, 2)[0]
        take(inputs, "pixel_values", PIXEL_DTYPES, 1, len(positions), _CHANNELS * patch**2)
        columns, rows = (last + 1 for last in positions.amax(0).tolist())
        fits = all(0 < side <= longest and side % pool == 0 for side in (rows, columns))
        index = torch.arange(len(positions), device=positions.device)
        if not (
            fits
            and rows * columns <= len(positions)
            and positions[rows * columns :].eq(-1).all()
            and positions.eq(torch.stack([index % columns, index // columns], 1))[
                : rows * columns
            ].all()
        ):
            raise InvalidRequestError(
                "The image's image_position_ids must list a whole grid row by row, and then -1 "
                f"for padding. Its sides must be multiples of {pool}, and at most {longest:,}."
            )
        return self._layout(rows * columns // pool**2)

    def build(self, config: Any) -> tuple[nn.Module, ...]:
        from transformers.models.gemma4 import modeling_gemma4 as code

        embedder = code.Gemma4MultimodalEmbedder(config.vision_config, config.text_config)
        return code.Gemma4VisionModel(config.vision_config), embedder

    def run(self, tower: nn.ModuleDict, inputs: Inputs) -> Tensor:
        pooled = tower["vision_tower"](*_without_padding(inputs)).last_hidden_state
        vectors: Tensor = tower["embed_vision"](pooled)
        return vectors[None]

    def _patches(self) -> tuple[int, int, int]:
        """The side of a patch in pixels, that of a vector in patches, and the longest image's."""
        config = self.config.vision_config
        return config.patch_size, config.pooling_kernel_size, config.position_embedding_size

    def _layout(self, num_rows: int) -> ImageLayout:
        return ImageLayout(f"{self._begin}{self.marker * num_rows}{self._end}", num_rows)


class Gemma4Unified(Gemma4):
    """It has no encoder, and embeds as one patch those that Gemma 4 would pool."""

    parts = ("embed_vision",)
    renamings: ClassVar[Mapping[str, str]] = {
        "vision_embedder.": "embed_vision.",
        "embed_vision.embedding_projection.": (
            "embed_vision.multimodal_embedder.embedding_projection."
        ),
    }

    def processor_settings(
        self, stored: Mapping[str, Any], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Its own processor needs torchvision. Gemma 4's does the same with the large patches."""
        return {**stored, **given, "patch_size": self._patches()[0], "pooling_kernel_size": 1}

    def build(self, config: Any) -> tuple[nn.Module, ...]:
        from transformers.models.gemma4_unified import modeling_gemma4_unified as code

        return (code.Gemma4UnifiedVisionEmbedder(config.vision_config, config.text_config),)

    def run(self, tower: nn.ModuleDict, inputs: Inputs) -> Tensor:
        made = tower["embed_vision"](*_without_padding(inputs), return_dict=True)
        vectors: Tensor = made.pooler_output
        return vectors

    def _patches(self) -> tuple[int, int, int]:
        config = self.config.vision_config
        return config.model_patch_size, 1, config.mm_posemb_size


def _without_padding(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Padding is for batches. Without it, attention needs no mask and takes its fastest kernel."""
    positions = inputs["image_position_ids"].long()
    count = int(positions[0, :, 0].ge(0).sum())
    return inputs["pixel_values"][:, :count], positions[:, :count]
