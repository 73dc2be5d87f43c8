"""Tells whether the weights in a PEFT model's state dict include its adapter.

The names are the same before and after `merge_adapter()`, so only the values can tell. A merge
moves each weight from its base value in the direction of `B @ A`, whatever the adapter's scale, and
rounding can hide a move but not turn it round. A corner of each matrix is enough to see that.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidRequestError

_CORNER = 48
_LORA = re.compile(r"(?<![^.])lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?![^.])")
_FIRST_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?A\.(?P<adapter>[^.]+)(\.weight)?"
)
_STARTS_AS_ZERO = ("B", "embedding_A")
# A merge at this scale or more shows in every layer whose update is above its rounding.
_LEAST_SCALE = 1 / 1024
# By chance, the moves that agree outnumber the others by about the square root of their count.
_DEVIATIONS = 5
_INSTEAD = (
    "To run the adapter beside the base, call `load_lora(name, peft_model)`. To replace the base, "
    "call `merge_adapter()` first, and `unmerge_adapter()` afterwards."
)


def corner(name: str, tensor: Tensor) -> Tensor | None:
    """The first few rows and columns of a matrix. Experts have none, since they are so many."""
    if tensor.ndim != 2 or not tensor.is_floating_point() or ".experts." in name:
        return None
    return tensor.detach()[:_CORNER, :_CORNER].to("cpu", copy=True)


def is_lora_tensor(name: str) -> bool:
    return _LORA.search(name) is not None


def check_merged(tensors: Mapping[str, Any], bases: Mapping[str, Tensor | None]) -> None:
    """Raise unless the LoRA tensors among `tensors` add nothing to the others.

    `bases` has the base model's `corner` for each of the others, under the same name.
    """
    lora = {name: found[1] for name in tensors if (found := _LORA.search(name))}
    first = next(iter(lora))
    for name in lora:
        if not isinstance(tensors[name], Tensor) or tensors[name].is_meta:
            raise InvalidRequestError(f"{name} is not a tensor that holds values.")
    if not any(".base_layer." in name and name not in lora for name in tensors):
        raise InvalidRequestError(
            f"{first} belongs to a PEFT adapter, and comes without the weights that it adapts. "
            + _INSTEAD
        )
    trained = [tensors[name] for name, kind in lora.items() if kind in _STARTS_AS_ZERO]
    if trained and not any(tensor.any() for tensor in trained):
        return
    layers = defaultdict(list)
    for adapter, layer in _layers(tensors, bases):
        layers[adapter].append(layer)
    # A trainer may hold a second adapter, such as its reference, which stays out of the merge.
    # GPT-2 stores its matrices transposed.
    if not any(_is_merged(own, flip) for own in layers.values() for flip in (False, True)):
        raise InvalidRequestError(
            f"{first} belongs to a PEFT adapter, and the other tensors are not this model's base "
            f"with that adapter merged, so nothing was updated. {_INSTEAD} If it is merged, into "
            "another base or by less than the weights' rounding, leave out the `lora_` tensors."
        )


@dataclass(frozen=True)
class _Layer:
    """The corners of one adapted matrix."""

    moved: Tensor
    """How far the given weights are from the base."""
    update: Tensor
    rounding: Tensor


def _layers(
    tensors: Mapping[str, Any], bases: Mapping[str, Tensor | None]
) -> Iterator[tuple[str, _Layer]]:
    for name, a in tensors.items():
        if not (found := _FIRST_FACTOR.fullmatch(name)):
            continue
        module, adapter, place = found["module"], found["adapter"], found.start("adapter") - 2
        b, key = tensors.get(f"{name[:place]}B{name[place + 1 :]}"), f"{module}.base_layer.weight"
        if (base := bases.get(key)) is None or b is None or b.shape[1:] != a.shape[:-1]:
            continue
        update = b.detach()[:_CORNER].cpu().float() @ a.detach()[:, :_CORNER].cpu().float()
        given = tensors[key].detach()[:_CORNER, :_CORNER].cpu()
        weights, base = given.double(), base.to(given.dtype).double()
        if f"{module}.lora_magnitude_vector.{adapter}.weight" in tensors:  # DoRA rescales rows.
            base = base * ((weights * base).sum(1) / (base * base).sum(1)).nan_to_num()[:, None]
        rounding = base.abs() * torch.finfo(given.dtype).eps + torch.finfo(given.dtype).tiny
        yield adapter, _Layer(weights - base, update.T if found["embedding"] else update, rounding)


def _is_merged(layers: list[_Layer], transposed: bool) -> bool:
    moves = margin = 0
    for layer in layers:
        update = layer.update.T if transposed else layer.update
        if update.shape != layer.moved.shape:
            continue
        if (update.abs() * _LEAST_SCALE > layer.moved.abs().max() + layer.rounding).any():
            return False
        agreement = layer.moved.sign() * update.sign()
        moves += int(layer.moved.count_nonzero())
        margin += int(agreement.sum())
    return margin > max(moves / 2, _DEVIATIONS * math.sqrt(moves))
