"""transformers' image processor, made on first use from the model's settings and the user's."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from huggingface_hub.dataclasses import validate_typed_dict
from torch import Tensor

from ...errors import InvalidRequestError, LLMError, ModelLoadError, unknown_name
from .family import Family, ImageLayout

_COLOUR_OPTIONS = (
    *("do_normalize", "image_mean", "image_std"),
    *("do_rescale", "rescale_factor", "resample"),
)
_CLASS_NAMES = ("image_processor_type", "feature_extractor_type", "processor_class", "auto_map")
_TRIAL_SIZE = (640, 320)


class ImageProcessor:
    """Any thread may use it. Two that come first at once each make an equal processor."""

    def __init__(
        self,
        name: str,
        family: Family,
        read_settings: Callable[[], Mapping[str, Any]],
        options: Mapping[str, Any],
    ) -> None:
        """`options` are the user's `mm_processor_kwargs`. If there are any, they are tried now."""
        self._name, self._family = name, family
        self._read_settings = functools.cache(read_settings)
        self._options = _without_none(copy.deepcopy(dict(options)))
        for option in options:
            if option not in (known := (*family.options, *_COLOUR_OPTIONS)):
                raise unknown_name("mm_processor_kwargs key", option, known)
        if options:
            self._try_options()

    @property
    def settings(self) -> dict[str, Any]:
        """The content of a preprocessor_config.json with the user's options. It needs no Pillow."""
        stored = _without_none(self._read_settings())
        try:
            return copy.deepcopy(self._family.processor_settings(stored, self._options))
        except (TypeError, ValueError) as error:
            raise self._unusable(error) from error

    @property
    def facts(self) -> dict[str, Any]:
        """The settings that can change the pixels."""
        return {name: value for name, value in self.settings.items() if name not in _CLASS_NAMES}

    def layout(self, width: int, height: int) -> ImageLayout:
        processor = self._processor
        try:
            if min(width, height) < 1:
                raise ValueError("it is empty")
            return self._family.layout(processor, width, height)
        except ValueError as error:
            raise InvalidRequestError(
                f"{self._name} cannot take an image of {width:,} by {height:,} pixels: "
                f"{str(error).rstrip('.')}."
            ) from None
        except (ArithmeticError, LookupError, TypeError) as error:
            raise self._unusable(error) from error

    def process(self, image: Any) -> dict[str, Tensor]:
        expected = self.layout(*image.size)
        try:
            inputs = self._family.process(self._processor, image)
            found = self._family.check_inputs(inputs)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self._unusable(error) from error
        if found != expected:
            raise self._unusable(
                f"it makes {found.num_rows:,} vectors of an image that has "
                f"{expected.num_rows:,} placeholders, so it does not suit the model's config."
            )
        return inputs

    @functools.cached_property
    def _processor(self) -> Any:
        if importlib.util.find_spec("PIL") is None:
            raise LLMError("Images need Pillow: pip install 'inproc-llm[images]'.")
        settings = self.facts
        try:
            processor = self._family.new_processor(settings)
            validate_typed_dict(processor.valid_kwargs, self._options)
        except Exception as error:  # transformers raises many kinds.
            raise self._unusable(error) from error
        return processor

    def _try_options(self) -> None:
        """Most wrong values show only once there are pixels."""
        self.layout(*_TRIAL_SIZE)
        from PIL import Image

        if not self.process(Image.new("RGB", _TRIAL_SIZE))["pixel_values"].isfinite().all():
            raise self._unusable("it makes pixels that are not finite.")

    def _unusable(self, reason: object) -> LLMError:
        if self._options:
            return InvalidRequestError(
                f"Cannot use the image processor of {self._name} with "
                f"mm_processor_kwargs={self._options!r}: {reason}"
            )
        return ModelLoadError(f"Cannot use the image processor of {self._name}: {reason}")


def _without_none(settings: Mapping[str, Any]) -> dict[str, Any]:
    """To transformers, None means the default."""
    return {name: value for name, value in settings.items() if value is not None}
