"""What differs between the families of models that see images."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ...errors import InvalidRequestError, UnsupportedModelError
from ..types import ImageRules

Inputs = Mapping[str, Tensor]
PIXEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.int32)


@dataclass(frozen=True)
class ImageLayout:
    """How an image appears in a prompt."""

    text: str
    """What stands in place of the template's marker, placeholders and all."""
    num_rows: int
    """The number of its placeholders."""
    grid: tuple[int, int] | None = None
    """Their rows and columns, if the family's positions follow them."""


class Family(ABC):
    """Making one imports nothing, so that a model which is given only text pays nothing."""

    parts: ClassVar[tuple[str, ...]]
    """transformers' names for the modules from pixels to vectors. Together they are the tower."""
    renamings: ClassVar[Mapping[str, str]] = {}
    """Prefixes that checkpoints have, and those that the modules have in their place."""
    processor_class: ClassVar[str]
    """The image processor that needs Pillow and not torchvision."""
    options: ClassVar[tuple[str, ...]]
    """The processor's settings that decide an image's size, and that a user may change."""
    rules: ImageRules
    marker: str

    def __init__(self, config: Any, tokenizer: Any) -> None:
        """Raises `UnsupportedModelError`, with a clause that says why, if images cannot work."""
        self.config = config

    @classmethod
    def own_name(cls, stored: str) -> str | None:
        """The tower's name for a checkpoint's tensor, or None if it is not the tower's."""
        name = re.sub(r"^model\.", "", stored)
        for old, new in cls.renamings.items():
            if name.startswith(old):
                return new + name.removeprefix(old)
        return name if name.partition(".")[0] in cls.parts else None

    def processor_settings(
        self, stored: Mapping[str, Any], given: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The model's own settings with the user's."""
        return {**stored, **given}

    def new_processor(self, settings: dict[str, Any]) -> Any:
        import transformers

        return getattr(transformers, self.processor_class)(**settings)

    @abstractmethod
    def layout(self, processor: Any, width: int, height: int) -> ImageLayout:
        """Raises `ValueError` for a size that the processor refuses."""

    @abstractmethod
    def process(self, processor: Any, image: Any) -> dict[str, Tensor]: ...

    @abstractmethod
    def check_inputs(self, inputs: Inputs) -> ImageLayout:
        """Raises `InvalidRequestError` unless the tower can take these as one image."""

    @abstractmethod
    def build(self, config: Any) -> tuple[nn.Module, ...]:
        """A module for each of `parts`, from a copy of the config."""

    @abstractmethod
    def run(self, tower: nn.ModuleDict, inputs: Inputs) -> Tensor:
        """`[levels, num_rows, hidden]`, from checked inputs on the tower's device."""


def token_text(config: Any, tokenizer: Any, field: str) -> str:
    """The token whose id the config has under this name."""
    token_id = getattr(config, field, None)
    is_id = isinstance(token_id, int) and token_id >= 0
    if not is_id or not (token := tokenizer.convert_ids_to_tokens(token_id)):
        raise UnsupportedModelError(f"its tokenizer lacks the config's {field}, {token_id}")
    return str(token)


def blank(width: int, height: int) -> NDArray[np.uint8]:
    """An image that takes no memory, for a processor's functions that read only its size."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


def take(inputs: Inputs, name: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> Tensor:
    """One of an image's tensors. None in `shape` is any size but 0."""
    if not isinstance(tensor := inputs.get(name), Tensor):
        raise InvalidRequestError(f"The image has no tensor named {name}.")
    if tensor.dtype not in dtypes:
        raise InvalidRequestError(
            f"The image's {name} holds {tensor.dtype}, not {' or '.join(map(str, dtypes))}."
        )
    sizes = zip(shape, tensor.shape, strict=False)
    if len(shape) != tensor.ndim or any(
        not has or wanted not in (None, has) for wanted, has in sizes
    ):
        wanted = ", ".join("n" if size is None else str(size) for size in shape)
        raise InvalidRequestError(
            f"The image's {name} has the shape {tuple(tensor.shape)}, but this model takes "
            f"({wanted})."
        )
    return tensor
