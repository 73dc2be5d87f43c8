"""Reads `mm_inputs`: images that the router has preprocessed, and their places in the prompt."""

from __future__ import annotations

import hashlib
import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from smg_grpc_proto.generated import common_pb2
from torch import Tensor

from ..engine.types import Adapter, EngineRequest, PromptImage
from ..engine.vision import Vision
from ..errors import InvalidRequestError
from ..frontend.runtime import Runtime
from ..options import SamplingParams

MAX_REQUEST_BYTES = 1 << 30
"""For the images of one request. A megapixel is 24 MB of Qwen's patches."""
MAX_HELD_BYTES = 4 << 30
"""For the images of all the requests that a worker holds."""

_PIXEL_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_INDEX_DTYPES = {"int64": torch.int64, "uint32": torch.uint32}
_MAX_DIMENSIONS = 5
_TRANSFORMERS_NAMES = {"pixel_position_ids": "image_position_ids"}
_UNSUPPORTED = {
    "video_urls": "video",
    "video_data": "video",
    "audio_urls": "audio",
    "audio_data": "audio",
    "image_urls": "fetching images; send them preprocessed, as the router does",
}


@dataclass(frozen=True)
class AbsentImage:
    """An image whose pixels the router has sent to another worker."""

    spans: tuple[range, ...]
    content_hash: bytes
    """Of the file, whatever was made of it. So it may show a mix-up, but never names a prefix."""

    @property
    def num_rows(self) -> int:
        return sum(map(len, self.spans))


def placeholder_id(runtime: Runtime) -> int | None:
    """The id that stands for an image's rows, also if this engine cannot run the tower."""
    if runtime.vision is not None:
        return runtime.vision.rules.token_id
    return getattr(runtime.info.config, "image_token_id", None)


def has_images(request: Any) -> bool:
    """Whether `mm_inputs` has anything in it. This copies none of it."""
    sent = request.mm_inputs
    if "items" in sent.DESCRIPTOR.fields_by_name:
        return len(sent.items) > 0
    return any(
        sent.HasField(field.name) if field.has_presence else len(getattr(sent, field.name))
        for field in sent.DESCRIPTOR.fields
    )


def read_images(
    runtime: Runtime, request: Any, prompt: list[int] | None, adapter: Adapter | None = None
) -> tuple[tuple[PromptImage, ...], tuple[AbsentImage, ...]]:
    """A request's images: all with their pixels, or all without. Too slow for an event loop.

    An encode worker has no `prompt` to check their places against.
    """
    if not has_images(request):
        return (), ()
    sent, vision = request.mm_inputs, runtime.vision
    if vision is None:
        raise InvalidRequestError(f"mm_inputs is set. {runtime.info.why_no_images}")
    is_itemized = "items" in sent.DESCRIPTOR.fields_by_name
    try:
        places = (_item_places if is_itemized else _batch_places)(sent, vision.rules.token_id)
        if prompt is not None:
            _check_places(runtime, vision, places, prompt, adapter)
        if not is_itemized:
            return tuple(_read(vision, sent, "pixel_values", places)), ()
        items = list(zip(sent.items, places, strict=True))
        if not any(item.HasField("encoder_input") for item in sent.items):
            return (), tuple(AbsentImage(spans, item.content_hash) for item, spans in items)
        read = (_read(vision, item, "encoder_input", [spans]) for item, spans in items)
        return tuple(image for (image,) in read), ()
    except InvalidRequestError as error:
        raise InvalidRequestError(f"mm_inputs: {error}") from None


def _check_places(
    runtime: Runtime,
    vision: Vision,
    places: list[tuple[range, ...]],
    prompt: list[int],
    adapter: Adapter | None,
) -> None:
    """The engine's own check, before any pixel is copied. Any grid of the right size will do."""
    outlines = tuple(
        PromptImage(b"", spans, (1, sum(map(len, spans))) if vision.rules.has_grid else None)
        for spans in places
    )
    sampling = SamplingParams(max_tokens=0)
    runtime.engine.check_fits(EngineRequest(prompt, sampling, adapter=adapter, images=outlines))


def _batch_places(sent: Any, token_id: int) -> list[tuple[range, ...]]:
    """The SGLang service has one message for all images, and one run of placeholders for each."""
    for name, what in _UNSUPPORTED.items():
        if getattr(sent, name):
            raise InvalidRequestError(f"{name} is set, but this worker does not support {what}.")
    for modality in sent.modalities:
        _check_modality(modality)
    _check_token(sent, "im_token_id", token_id)
    if not sent.mm_placeholders:
        raise InvalidRequestError("mm_placeholders is empty, so the images have no place.")
    return [(span,) for span in _spans(sent.mm_placeholders)]


def _item_places(sent: Any, token_id: int) -> list[tuple[range, ...]]:
    names = {number: name for name, number in common_pb2.Modality.items()}
    for item in sent.items:
        _check_modality(names.get(item.modality, str(item.modality)))
        _check_token(item, "placeholder_token_id", token_id)
    return [_spans(item.placeholders) for item in sent.items]


def _spans(placeholders: Iterable[Any]) -> tuple[range, ...]:
    return tuple(range(run.offset, run.offset + run.length) for run in placeholders)


def _check_modality(name: str) -> None:
    if name.lower() != "image":
        raise InvalidRequestError(
            f"The modality is {reprlib.repr(name.lower())}, but this worker supports only images."
        )


def _check_token(message: Any, name: str, token_id: int) -> None:
    if message.HasField(name) and (given := getattr(message, name)) != token_id:
        raise InvalidRequestError(f"{name} is {given}, but this model's is {token_id}.")


def _read(
    vision: Vision, message: Any, pixel_field: str, places: list[tuple[range, ...]]
) -> Iterable[PromptImage]:
    if not message.HasField(pixel_field):
        raise InvalidRequestError(
            f"{pixel_field} is missing. This worker takes images as the router preprocesses them."
        )

    # gRPC holds the message until the call ends, so a copy is made only once the tower needs it.
    # That copies all of the message's images, so it is kept for those that the tower takes next.
    ahead: dict[int, Mapping[str, Tensor]] = {}

    def inputs_of(number: int) -> Mapping[str, Tensor]:
        if number not in ahead:
            ahead.update(enumerate(_split(message, pixel_field, len(places))[number:], number))
        for passed in range(number):
            ahead.pop(passed, None)
        return ahead.pop(number)

    for number, inputs in enumerate(_split(message, pixel_field, len(places))):
        layout, spans = vision.check_inputs(inputs), places[number]
        if layout.num_rows != (num_rows := sum(map(len, spans))):
            raise InvalidRequestError(
                f"An image has {num_rows:,} placeholders, but its pixels give "
                f"{layout.num_rows:,} vectors."
            )
        yield PromptImage(_digest(inputs), spans, layout.grid, partial(inputs_of, number))


def _split(message: Any, pixel_field: str, count: int) -> list[dict[str, Tensor]]:
    """The tower's inputs for each of a message's images, under transformers' names."""
    pixels = _tensor(pixel_field, getattr(message, pixel_field), _PIXEL_DTYPES)
    others = {}
    for name, sent in message.model_specific_tensors.items():
        if "video" in name:
            raise InvalidRequestError(f"{name:.80} is set, but this worker does not support video.")
        tensor = _tensor(name, sent, _INDEX_DTYPES | _PIXEL_DTYPES)
        if len(tensor) != count:
            raise InvalidRequestError(f"{name:.80} has {len(tensor):,} rows for {count:,} images.")
        # torch has hardly any operations on uint32.
        tensor = tensor.long() if tensor.dtype == torch.uint32 else tensor
        others[_TRANSFORMERS_NAMES.get(name, name)] = tensor
    # Qwen's images lie end to end, with a row for each patch. Others have a row for each image.
    patches = others.pop("patches_per_image", None)
    if patches is None and "image_grid_thw" in others:
        patches = others["image_grid_thw"].reshape(count, -1).prod(1)
    rows = [1] * count if patches is None else patches.long().flatten().tolist()
    if len(rows) != count or min(rows) < 1 or sum(rows) != len(pixels):
        raise InvalidRequestError(
            f"{pixel_field} has {len(pixels):,} rows, but the images have {reprlib.repr(rows)}."
        )
    return [
        {"pixel_values": part} | {name: other[n : n + 1] for name, other in others.items()}
        for n, part in enumerate(pixels.split(rows))
    ]


def _tensor(name: str, sent: Any, dtypes: Mapping[str, torch.dtype]) -> Tensor:
    field = (sent.WhichOneof("payload") or "inline") if sent.DESCRIPTOR.oneofs else "data"
    if field in ("shm", "remote"):
        raise InvalidRequestError(
            f"{name:.80} is a {field} handle, but this worker takes only inline tensors. Start the "
            "router with --multimodal-tensor-transport inline."
        )
    if (dtype := dtypes.get(sent.dtype)) is None:
        raise InvalidRequestError(
            f"{name:.80} has the dtype {reprlib.repr(sent.dtype)}, not {' or '.join(dtypes)}."
        )
    data, shape = getattr(sent, field), list(sent.shape)
    if not 0 < len(shape) <= _MAX_DIMENSIONS or not (
        0 < len(data) == math.prod(shape) * dtype.itemsize
    ):
        raise InvalidRequestError(
            f"{name:.80} has {len(data):,} bytes for the shape {reprlib.repr(shape)} in "
            f"{sent.dtype}."
        )
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def _digest(inputs: Mapping[str, Tensor]) -> bytes:
    digest = hashlib.sha256(b"tower inputs")
    for name, tensor in sorted(inputs.items()):
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        digest.update(tensor.view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
