"""What all readers share: finding a checkpoint's quantised layers, and checking their tensors."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ....errors import ModelLoadError, UnsupportedModelError
from ...models.stored import StoredMatrix, expert_modules
from ..wrappers import Renamed

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# Activations and the KV cache are not quantised here, so their scales have no use.
_ACTIVATION_SCALE = re.compile(
    r"\.(input|output|[qkv]|kv|prob)_(scale|global_scale|zero_point)$|[._]activation_scale$"
)
# Text runs without these parts, whether or not they can be read.
_NOT_TEXT = re.compile(
    r"(?<![^.])(visual|(vision|audio)_(tower|model|embedder)|embed_vision|connector"
    r"|multi_modal_projector)\."
)
_ALL_EXPERTS = re.compile(r"\.experts\.\w+_proj$")
_TENSORS_OF_A_LAYER = 6
# No tensor shows these: the tool's own layers rotate their inputs, or add an adapter from afar.
_AT_RUN_TIME = ("rotation", "rotation_config", "spinquant_config", "transform_config", "adapter")


class SplitCheckpoint(NamedTuple):
    tensors: Mapping[str, Tensor]
    matrices: Mapping[str, StoredMatrix]
    """Under the names that plain weights would have. Experts are apart, however they are stored."""


def unsupported(model_name: str, what: str, advice: str = "") -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{model_name} is quantised with {what}, which is not supported. {advice}Load the "
        "unquantised model, with quantize='int8' or 'int4' if memory is short."
    )


@dataclass(frozen=True)
class Layer:
    """The tensors of one quantised layer, by what follows `prefix` in their names.

    A tensor is mapped from its file, and the mapping counts as our memory. So a reader keeps
    none, and asks again for each range of outputs.
    """

    model_name: str
    prefix: str
    names: Collection[str]
    fetch: Callable[[str], Tensor]
    used: set[str]
    expert: int | None = None
    """Which expert this is, if the tensors hold all of them."""

    def __contains__(self, part: str) -> bool:
        return self.prefix + part in self.names

    def __getitem__(self, part: str) -> Tensor:
        tensor = self.fetch(self.prefix + part)
        return tensor if self.expert is None or not tensor.ndim else tensor[self.expert]

    def take(self, part: str, dtypes: Collection[torch.dtype], *shape: int | None) -> Tensor:
        """A tensor that the layer needs. Its shape is checked if one is given; None is any size."""
        if part not in self:
            raise self.fault(part, "is missing")
        self.used.add(self.prefix + part)
        tensor = self[part]
        if tensor.dtype not in dtypes:
            raise self.fault(part, f"holds {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        sizes = zip(shape, tensor.shape, strict=False)
        if shape and (len(shape) != tensor.ndim or any(a not in (None, b) for a, b in sizes)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.fault(part, f"has the shape {tuple(tensor.shape)}, not ({wanted})")
        if not tensor.numel():
            raise self.fault(part, "is empty")
        return tensor

    def fault(self, part: str, problem: str) -> ModelLoadError:
        return ModelLoadError(
            f"Cannot read the quantised weights of {self.model_name}: "
            f"{self.prefix}{part} {problem}."
        )


class Scheme(ABC):
    """A reader. Making one refuses the variants that the config shows it cannot read."""

    name: ClassVar[str]
    marker: ClassVar[re.Pattern[str]]
    """Matches the name of one tensor in each quantised layer. Its first group is the prefix."""
    bits = 4
    """The fewest that a weight has."""
    has_act_order = False

    def __init__(self, fields: Mapping[str, Any], model_name: str) -> None:
        """`fields` are those of the `quantization_config`."""
        self._model_name = model_name
        for key in _AT_RUN_TIME:
            if fields.get(key) or (fields.get("meta") or {}).get(key):
                raise self._unsupported(f"and {key!r} in its config")

    @abstractmethod
    def read(self, layer: Layer) -> StoredMatrix:
        """Check a layer's tensors. Its codes are read only when the matrix is."""

    def split(self, tensors: Mapping[str, Tensor], with_towers: bool = False) -> SplitCheckpoint:
        fetch = functools.lru_cache(_TENSORS_OF_A_LAYER)(tensors.__getitem__)
        used: set[str] = set()
        matrices: dict[str, StoredMatrix] = {}
        for marked in filter(None, map(self.marker.fullmatch, tensors)):
            if _NOT_TEXT.search(prefix := marked[1]) and not with_towers:
                continue
            layer = Layer(self._model_name, prefix, tensors, fetch, used)
            if _ALL_EXPERTS.search(prefix):
                matrices |= self._experts(layer, marked.string.removeprefix(prefix))
            else:
                matrices[f"{prefix}weight" if prefix.endswith(".") else prefix] = self.read(layer)
        rest = [name for name in tensors if name not in used and not _ACTIVATION_SCALE.search(name)]
        if twice := next(filter(matrices.__contains__, rest), None):
            raise ModelLoadError(f"{self._model_name} has {twice} both quantised and plain.")
        return SplitCheckpoint(Renamed(tensors, {name: name for name in rest}), matrices)

    def _unsupported(self, variant: str) -> UnsupportedModelError:
        return unsupported(self._model_name, f"{self.name} {variant}")

    def _experts(self, layer: Layer, marked: str) -> dict[str, StoredMatrix]:
        """A matrix for each expert and projection, from tensors that hold all experts."""
        if "" not in layer or layer[""].ndim != 3:
            raise self._unsupported(f"and all experts packed together in {layer.prefix}")
        count, matrices = len(layer[""]), {}
        if layer[marked].shape[:1] not in ((), (count,)):
            raise layer.fault(marked, f"does not have an entry for each of {count} experts")
        for expert in range(count):
            whole = self.read(replace(layer, expert=expert))
            modules = expert_modules(layer.prefix, expert)
            outputs = torch.arange(whole.shape[0], device="cpu").tensor_split(len(modules))
            for module, own in zip(modules, outputs, strict=True):
                matrices[f"{module}.weight"] = whole.select(own)
        return matrices
