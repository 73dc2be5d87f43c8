"""Turns a `device_map` into a `Placement` of a meta model's modules, with accelerate."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ....errors import InvalidRequestError, ModelLoadError
from ...memory import format_bytes
from ..placement import Placement, resolve_device
from .meta_model import MetaModel


def infer_device_map(
    meta_model: MetaModel, strategy: str, room: Mapping[int | str, int], sizes: Mapping[str, int]
) -> dict[str, Any]:
    """accelerate's map, from the bytes that each device has and that each parameter takes."""
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    # accelerate measures parameters by shape and dtype, so it gets a copy with as many bytes.
    as_bytes = {
        id(parameter): nn.Parameter(
            torch.empty(sizes[name], dtype=torch.uint8, device="meta"), requires_grad=False
        )
        for name, parameter in meta_model.module.named_parameters()
    }
    module = copy.deepcopy(meta_model.module, as_bytes)
    shared = {"no_split_module_classes": list(module._no_split_modules)}
    limits = dict(room)
    if strategy != "sequential":
        limits = get_balanced_memory(
            module, limits, low_zero=strategy == "balanced_low_0", **shared
        )
    device_map = dict(infer_auto_device_map(module, limits, offload_buffers=True, **shared))
    if "disk" in device_map.values():
        size = sum(sizes.values())
        raise ModelLoadError(
            f"The weights need {format_bytes(size)}, and do not fit in the "
            f"{format_bytes(sum(room.values()))} that the GPUs and the host have for them. "
            "Use quantize='int8' or 'int4', or a smaller model."
        )
    return device_map


def place(meta_model: MetaModel, device_map: Mapping[str, Any]) -> Placement:
    """Check a map of module names to devices."""
    parts = [path for path, _ in placed_modules(meta_model.module)]
    devices = {}
    for key, device in device_map.items():
        # A whole model's map also places its vision tower, which is not loaded.
        prefix = "" if key in ("", "model") else meta_model.rename(f"{key}.")
        if prefix is None:
            continue
        path = prefix.rstrip(".") or key
        if path and not any(f"{part}.".startswith(f"{path}.") for part in parts):
            raise InvalidRequestError(
                f"device_map names {key!r}, which is not a part that can be placed. Use whole "
                f"layers and the modules around them: {', '.join(parts[:3])}, ..., {parts[-1]}."
            )
        devices[path] = resolve_device(device, "device_map")
    placement = Placement(devices)
    for path, part in placed_modules(meta_model.module):
        if not placement.covers(path):
            if any(True for _ in part.parameters()):
                raise InvalidRequestError(f"device_map gives no device for {path!r}.")
            # As in accelerate, a module with no weights may be left out.
            devices[path] = next(iter(devices.values()))
    return placement


def placed_modules(
    root: Any, module: Any = None, path: str = ""
) -> Iterator[tuple[str, nn.Module]]:
    """The units that lie on one device: whole layers, and other modules that hold tensors."""
    for name, child in (root if module is None else module).named_children():
        own = [*child._parameters.values(), *child._buffers.values()]
        if type(child).__name__ in root._no_split_modules or any(t is not None for t in own):
            yield path + name, child
        else:
            yield from placed_modules(root, child, f"{path}{name}.")
