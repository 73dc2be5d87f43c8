"""Where a model takes adapters, and packing one into the form that a slot holds."""

from __future__ import annotations

import hashlib
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import ModelLoadError, UnsupportedModelError
from ..memory import reserve
from ..models.linear import Linear, Part
from ..models.weights import Weights
from ..ops.types import LORA_ALIGNMENT, LORA_ENTRY_WORDS, MAX_LORA_PARTS, LoraEntry
from ..types import Adapter, LoraNeeds, PackedLora
from .peft import LoraModule, PeftAdapter, without_base_layer
from .tower import TOWER_NAME, tower_digest

logger = logging.getLogger(__name__)

# A head runs on the sampled rows, and an expert on those routed to it: not on the step's rows.
_OTHER_ROWS = re.compile(r"^[^.]+$|^lm_head\.|\.experts\.\d+\.")
_NOT_RUN = re.compile(r"visual|vision|audio|multi_modal|connector|(^|\.)mtp\.")
_MAX_LENGTH = 2**31 - 1


def adaptable_layers(weights: Weights) -> list[list[Linear]]:
    """For each device, the layers whose rows may each have another adapter.

    Layer `n` of a device has the entries from `n * MAX_LORA_PARTS` in its table.
    """
    by_device: defaultdict[object, list[Linear]] = defaultdict(list)
    for linear in weights.linears:
        if not _OTHER_ROWS.search(linear.parts[0].name) and len(linear.parts) <= MAX_LORA_PARTS:
            by_device[linear.ops].append(linear)
    return list(by_device.values())


class _Place(NamedTuple):
    device: int
    entry: int
    in_features: int
    part: Part


class LoraLayout:
    """The shapes and names of a model's layers. It holds no weights, and any thread may use it."""

    def __init__(self, weights: Weights) -> None:
        layers = adaptable_layers(weights)
        self._rename = weights.rename
        self._devices = [(len(own), own[0].ops.dtype) for own in layers]
        self._places: dict[str, list[_Place]] = {}
        for device, own in enumerate(layers):
            for index, linear in enumerate(own):
                for entry, part in enumerate(linear.parts, index * MAX_LORA_PARTS):
                    place = _Place(device, entry, linear.in_features, part)
                    self._places.setdefault(part.name, []).append(place)
        self._known = {*weights.parameters, *weights.aliases}.union(*weights.pieces.values())
        self._known_modules = {name.rpartition(".")[0] for name in self._known}

    def own_name(self, name: str) -> str | None:
        """The model's name for an adapter's parameter, or None if it does not run that part."""
        own = self._rename(without_base_layer(name))
        return own if own or _NOT_RUN.search(name) else name

    def own_path(self, path: str) -> str | None:
        own = self.own_name(f"{path}.weight")
        return own and own.removesuffix(".weight")

    def takes(self, path: str) -> bool:
        """Whether each request can have its own adapter in this module."""
        return self.own_path(path) in self._places

    def check_takes_all(self, peft: PeftAdapter) -> None:
        paths = [path for path in (*peft.modules, *peft.token_rows) if not self.takes(path)]
        names = [(path, self.own_path(path)) for path in paths]
        names += [(name, self.own_name(name)) for name in peft.whole]
        for name, own in names:
            if own and own not in self._known_modules and own not in self._known:
                raise ModelLoadError(
                    f"{peft.source} has {name}, which this model lacks. Its base is "
                    f"{peft.config.get('base_model_name_or_path')!r}."
                )
        if static := [name for name, own in names if own]:
            raise UnsupportedModelError(
                f"{peft.source} changes {listed(static)}, which cannot differ from request to "
                "request. Make an LLM from the adapter itself: pass it in place of the model."
            )

    def pack(self, name: str, peft: PeftAdapter) -> Adapter:
        """A copy of the modules that `takes` accepts."""
        found: list[dict[int, tuple[Part, LoraModule, float]]] = [{} for _ in self._devices]
        for path, module in peft.modules.items():
            for place in self._places.get(self.own_path(path) or "", ()):
                shape = (len(module.b), module.a.shape[1])
                if shape != (wanted := (place.part.module_outputs, place.in_features)):
                    raise ModelLoadError(
                        f"{peft.source} was made for another model: its {path} has the shape "
                        f"{shape}, but this model's is {wanted}. Its base is "
                        f"{peft.config.get('base_model_name_or_path')!r}."
                    )
                scale = peft.scale(path, len(module.a))
                found[place.device][place.entry] = place.part, module, scale
        packed = [_pack(own, *device) for own, device in zip(found, self._devices, strict=True)]
        for own in packed:
            if not all(
                math.isfinite(end) for one in (own.weights, own.vectors) for end in one.aminmax()
            ):
                raise ModelLoadError(f"{peft.source} holds NaN, or numbers that are too large.")
        digest = hashlib.sha256()
        for label, tensor in self._contents(peft, packed):
            digest.update(f"{label} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return Adapter(name, digest.hexdigest()[:32], tuple(packed), tower_digest(peft))

    def warn_of_unused(self, peft: PeftAdapter, merges_tower: bool = False) -> None:
        names = [*(f"{path}.weight" for path in peft.modules), *peft.whole]
        unused = [name for name in names if self.own_name(name) is None]
        if merges_tower:
            unused = [name for name in unused if not TOWER_NAME.search(name)]
        if unused:
            refuses_images = not merges_tower and tower_digest(peft)
            logger.warning(
                "%s also changes %s. Text does not pass through that part of the model, so the "
                "engine does not load it%s.",
                peft.source,
                listed(unused),
                ", and refuses images with this adapter" if refuses_images else "",
            )

    def _contents(
        self, peft: PeftAdapter, packed: Iterable[PackedLora]
    ) -> Iterator[tuple[object, Tensor]]:
        """All that an adapter does, with what is merged into the base for it."""
        for own in packed:
            yield from ((own.dora, tensor) for tensor in (own.table, own.weights, own.vectors))
        for name in sorted(filter(self.own_name, peft.whole)):
            yield name, peft.whole[name]
        for path in sorted(peft.token_rows):
            yield peft.token_ids(path), peft.token_rows[path]
        for path, module in sorted(peft.modules.items()):
            if self.own_path(path) and not self.takes(path):
                label = path, peft.scale(path, len(module.a)), peft.config.get("alpha_pattern")
                tensors = module.a, module.b, module.magnitudes, module.bias
                yield from ((label, tensor) for tensor in tensors if tensor is not None)


def listed(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


class _Block:
    """Collects tensors that will lie end to end."""

    def __init__(self) -> None:
        self.length = 0
        self._tensors: list[tuple[int, Tensor]] = []

    def add(self, tensor: Tensor) -> int:
        offset = self.length
        self._tensors.append((offset, tensor))
        self.length += tensor.numel() + -tensor.numel() % LORA_ALIGNMENT
        if self.length > _MAX_LENGTH:
            raise UnsupportedModelError(f"An adapter may have at most {_MAX_LENGTH:,} weights.")
        return offset

    def join(self, dtype: torch.dtype) -> Tensor:
        joined = reserve((max(self.length, LORA_ALIGNMENT),), dtype)
        for offset, tensor in self._tensors:
            joined[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)
        return joined


def _pack(
    found: dict[int, tuple[Part, LoraModule, float]], num_layers: int, dtype: torch.dtype
) -> PackedLora:
    weights, vectors = _Block(), _Block()
    entries = [LoraEntry()] * (num_layers * MAX_LORA_PARTS)
    for index, (part, module, scale) in sorted(found.items()):
        rows = slice(None) if part.rows is None else part.rows
        offsets = [weights.add(module.a), weights.add(module.b[rows].T)]
        if module.magnitudes is not None or module.bias is not None:
            ones = torch.ones(len(module.b), dtype=torch.float32)
            gains = ones if module.magnitudes is None else module.magnitudes.to(ones)
            shifts = 0 * ones if module.bias is None else scale * module.bias.to(ones)
            offsets.append(vectors.add(torch.stack([gains[rows], shifts[rows]])))
        entries[index] = LoraEntry(len(module.a), scale, *offsets)
    table = torch.frombuffer(bytearray().join(map(LoraEntry.pack, entries)), dtype=torch.int32)
    joined = weights.join(dtype), vectors.join(torch.float32)
    layers = frozenset(index // MAX_LORA_PARTS for index in found)
    rank = max(entry.rank for entry in entries)
    needs = LoraNeeds(len(joined[0]), len(joined[1]), rank, layers)
    dora = tuple(index for index in sorted(found) if found[index][1].magnitudes is not None)
    return PackedLora(*joined, table.view(-1, LORA_ENTRY_WORDS), dora, needs)
