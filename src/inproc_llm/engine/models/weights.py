"""A model's weights under their Hugging Face names, whatever layout the back end keeps them in."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...errors import InvalidRequestError, ModelLoadError
from ..ops import Ops, quantization
from ..ops.types import LinearWeight, Norm, QuantFormat

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parameter:
    """One tensor of a checkpoint, and how to put its values in place."""

    shape: tuple[int, ...]
    write: Callable[[Tensor], object]
    packed: bool = False
    """Whether the tensor holds bytes of a quantised format, and not floating-point numbers."""


class Weights:
    """Allocates a model's weights, empty, and remembers which checkpoint tensor goes where."""

    def __init__(self, quantize: str | None = None) -> None:
        self.format: QuantFormat = "int8" if quantize == "int8" else "dense"
        self.parameters: dict[str, Parameter] = {}
        """The parameters, under the names and in the shapes of a transformers state dict."""
        self.pieces: dict[str, dict[str, Parameter]] = {}
        """For some parameters, the tensors that a checkpoint may hold in their place."""
        self.aliases: dict[str, str] = {}
        """Further names of tied parameters."""
        self.rename: Callable[[str], str | None] = lambda name: name
        """Our name for a checkpoint's tensor, or None for one that is skipped on purpose."""
        self.tensors: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    # Allocating

    def new_matrix(
        self, ops: Ops, outputs: int, inputs: int, bias: bool, format: QuantFormat | None = None
    ) -> LinearWeight:
        """Allocate a matrix. The caller adds the `parameters` that write to it."""
        format = format or self.format
        if format == "dense":
            matrix = ops.new_matrix(outputs, inputs, bias)
        else:
            matrix = ops.new_quantized_matrix(outputs, inputs, bias, format)
        self.tensors += [t for t in (matrix.data, matrix.scales, matrix.bias) if t is not None]
        return matrix

    def matrix(
        self,
        ops: Ops,
        parts: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        format: QuantFormat | None = None,
    ) -> LinearWeight:
        """One merged matrix for linear layers on one input. `parts` maps names to output widths."""
        matrix = self.new_matrix(ops, sum(parts.values()), inputs, bias, format)
        first = 0
        for name, outputs in parts.items():
            write = partial(write_weights, ops, matrix, first)
            self.parameters[f"{name}.weight"] = Parameter((outputs, inputs), write)
            if bias:
                write = partial(write_bias, matrix, first)
                self.parameters[f"{name}.bias"] = Parameter((outputs,), write)
            first += outputs
        return matrix

    def vector(self, ops: Ops, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        vector = ops.new_vector(size) if dtype is None else ops.new_vector(size).to(dtype)
        self.tensors.append(vector)
        self.parameters[name] = Parameter((size,), vector.copy_)
        return vector

    def norm(self, ops: Ops, name: str, size: int, eps: float, offset: float = 0.0) -> Norm:
        return Norm(self.vector(ops, f"{name}.weight", size), eps, offset)

    # Writing

    def match(
        self, stored_names: Iterable[str]
    ) -> tuple[dict[str, Parameter], list[str], list[str]]:
        """The parameter for each stored name; the names that are missing; those that are unused."""
        stored = {self.rename(name): name for name in stored_names}
        stored.pop(None, None)
        for alias, name in self.aliases.items():
            if alias in stored:
                stored.setdefault(name, stored.pop(alias))
        found: dict[str, Parameter] = {}
        missing: list[str] = []
        for name, parameter in self.parameters.items():
            wanted = {name: parameter}
            if name not in stored and not stored.keys().isdisjoint(self.pieces.get(name, ())):
                wanted = self.pieces[name]
            found |= {stored[key]: value for key, value in wanted.items() if key in stored}
            missing += [key for key in wanted if key not in stored]
        return found, missing, [name for name in stored.values() if name not in found]

    @torch.no_grad()
    def fill(self, tensors: Mapping[str, Tensor], model_name: str) -> None:
        """Write every parameter from a checkpoint, holding one of its tensors at a time."""
        found, missing, unused = self.match(tensors)
        if missing == ["lm_head.weight"]:
            raise ModelLoadError(
                f"{model_name} has no language-model head: lm_head.weight is missing, and its "
                "config does not tie it to the embeddings. Save it from AutoModelForCausalLM."
            )
        if missing:
            raise ModelLoadError(
                f"{len(missing)} of the weights of {model_name} are missing, such as {missing[0]}."
            )
        if unused:
            logger.warning(
                "%s has %d unused tensors, such as %s.", model_name, len(unused), unused[0]
            )
        for name, parameter in found.items():
            tensor = tensors[name]
            if problem := _mismatch(name, tensor, parameter):
                raise ModelLoadError(
                    f"The weights of {model_name} do not fit its config: {problem}"
                )
            parameter.write(tensor)

    def check_update(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise unless every tensor fits a parameter. An update may leave parameters out."""
        found, _, unused = self.match(tensors)
        if not found:  # Even names that are skipped on purpose must not be all that there is.
            unused = list(tensors)
        if unused:
            raise InvalidRequestError(
                f"The model has no weight named {unused[0]!r} ({len(unused)} unknown in all). "
                f"Use the names of a transformers state dict, like {next(iter(self.parameters))}."
            )
        for name, parameter in found.items():
            if problem := _mismatch(name, tensors[name], parameter):
                raise InvalidRequestError(problem)
        given = {self.rename(name): tensor for name, tensor in tensors.items()}
        for alias, name in self.aliases.items():
            if alias in given and name in given and not _same(given[alias], given[name]):
                raise InvalidRequestError(
                    f"{alias} and {name} differ, but this model ties them. Give only one."
                )


def write_weights(ops: Ops, matrix: LinearWeight, first: int, values: Tensor) -> None:
    """Write floating-point weights from output `first` on, quantising them if the matrix is."""
    if matrix.format == "dense":
        ops.write_matrix(matrix, first, values)
        return
    step = quantization.block_outputs(matrix.in_features)
    for start in range(0, len(values), step):
        block = values[start : start + step].to(ops.device)
        codes, scales = quantization.quantize(block, matrix.format)
        ops.write_matrix(matrix, first + start, codes)
        ops.write_scales(matrix, first + start, scales)


def write_bias(matrix: LinearWeight, first: int, values: Tensor) -> None:
    assert matrix.bias is not None
    matrix.bias[first : first + len(values)].copy_(values)


def _same(first: object, second: Tensor) -> bool:
    if not isinstance(first, Tensor):
        return False
    is_shared = (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride())
    return is_shared or first.to(second).equal(second)


def _mismatch(name: str, tensor: object, parameter: Parameter) -> str | None:
    if not isinstance(tensor, Tensor):
        return f"{name} is a {type(tensor).__name__}, not a tensor."
    if tensor.is_meta:
        return f"{name} is on the meta device, and holds no values."
    if tuple(tensor.shape) != parameter.shape:
        return f"{name} has the shape {tuple(tensor.shape)}, but the model's is {parameter.shape}."
    # An 8-bit float is a quantised code too, whose scale lies elsewhere.
    is_plain = tensor.is_floating_point() and tensor.element_size() > 1
    if not (tensor.dtype == torch.uint8 if parameter.packed else is_plain):
        wanted = "torch.uint8" if parameter.packed else "floating-point numbers of 16 bits or more"
        return f"{name} holds {tensor.dtype}, but the model takes {wanted}."
    return None
