"""A model's weights under their Hugging Face names, whatever layout the back end keeps them in."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...errors import InvalidRequestError, ModelLoadError
from ..ops import Ops, quantization, rounding
from ..ops.formats import QuantFormat
from ..ops.types import LinearWeight, Norm
from .linear import Linear, Part, Product
from .stored import StoredMatrix

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parameter:
    """One tensor of a checkpoint, and how to put its values in place."""

    shape: tuple[int, ...]
    write: Callable[[Tensor], object]
    packed: bool = False
    """Whether the tensor holds bytes of a quantised format, and not floating-point numbers."""
    write_stored: Callable[[StoredMatrix], object] | None = None
    """Takes a checkpoint's quantised matrix as it is. Without it, that is expanded for `write`."""


@dataclass(frozen=True, eq=False)
class Target:
    """Where a parameter's outputs, or only its `rows`, go: into `matrix` from `first` on."""

    ops: Ops
    matrix: LinearWeight
    first: int
    rows: Tensor | None = None

    def write(self, values: Tensor) -> None:
        write_weights(self.ops, self.matrix, self.first, self._own(values))

    def write_bias(self, values: Tensor) -> None:
        write_bias(self.matrix, self.first, self._own(values))

    def write_stored(self, stored: StoredMatrix) -> None:
        if self.matrix.format != stored.format:
            self.write(stored.dequantize())
            return
        for first, rows in (stored if self.rows is None else stored.select(self.rows)).pieces():
            self.ops.write_matrix(self.matrix, self.first + first, rows.codes)
            self.ops.write_scales(self.matrix, self.first + first, rows.scales)

    def _own(self, values: Tensor) -> Tensor:
        return values if self.rows is None else values[self.rows]


def matrix_parameter(shape: tuple[int, int], targets: Sequence[Target]) -> Parameter:
    def write(values: Tensor) -> None:
        for target in targets:
            target.write(values)

    def write_stored(stored: StoredMatrix) -> None:
        for target in targets:
            target.write_stored(stored)

    return Parameter(shape, write, write_stored=write_stored)


class Weights:
    """Allocates a model's weights, empty, and remembers which checkpoint tensor goes where."""

    def __init__(
        self, quantize: str | None = None, stored: Mapping[str, StoredMatrix] | None = None
    ) -> None:
        """`stored` has a checkpoint's quantised matrices, under our names for their parameters."""
        self._quantize, self._stored = quantize, dict(stored or {})
        self._targets: dict[str, list[Target]] = {}
        self.linears: list[Linear] = []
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

    @property
    def is_quantized(self) -> bool:
        return any(one.matrix.format for linear in self.linears for one in linear.products)

    # Allocating

    def format_of(self, name: str, is_vocabulary: bool = False) -> QuantFormat | None:
        """The format of a parameter: the checkpoint's, or else the one that `quantize` gives."""
        if stored := self._stored.get(name):
            return stored.format
        return rounding.format_at_load(self._quantize, is_vocabulary)

    def new_matrix(
        self, ops: Ops, outputs: int, inputs: int, bias: bool, format: QuantFormat | None
    ) -> LinearWeight:
        """Allocate a matrix. The caller adds the `parameters` that write to it."""
        if format is None:
            matrix = ops.new_matrix(outputs, inputs, bias)
        else:
            matrix = ops.new_quantized_matrix(outputs, inputs, bias, format)
        self.tensors += matrix.tensors
        return matrix

    def vocabulary(self, ops: Ops, name: str, tokens: int, size: int) -> LinearWeight:
        """An embedding or an output matrix, which has a row for each token."""
        key = f"{name}.weight"
        format = self.format_of(key, is_vocabulary=True) if self._order_of(key) is None else None
        matrix = self.new_matrix(ops, tokens, size, False, format)
        self.parameters[key] = matrix_parameter((tokens, size), [Target(ops, matrix, 0)])
        return matrix

    def linear(
        self,
        ops: Ops,
        parts: Mapping[str, int] | Sequence[Part],
        inputs: int,
        bias: bool = False,
        dense: bool = False,
    ) -> Linear:
        """One layer for projections of one input. A mapping has their names and output widths."""
        if isinstance(parts, Mapping):
            parts = [Part(name, outputs) for name, outputs in parts.items()]
        runs: list[tuple[QuantFormat | None, Tensor | None, list[Part]]] = []
        for part in parts:
            key = f"{part.name}.weight"
            format, order = (None, None) if dense else (self.format_of(key), self._order_of(key))
            if not runs or runs[-1][0] != format or not _same_order(runs[-1][1], order):
                runs.append((format, order, []))
            runs[-1][2].append(part)
        products = [self._product(ops, inputs, bias, *run) for run in runs]
        self.linears.append(Linear(ops, parts, products))
        return self.linears[-1]

    def _product(
        self,
        ops: Ops,
        inputs: int,
        bias: bool,
        format: QuantFormat | None,
        order: Tensor | None,
        parts: Sequence[Part],
    ) -> Product:
        matrix = self.new_matrix(ops, sum(part.outputs for part in parts), inputs, bias, format)
        first = 0
        for part in parts:
            targets = self._targets.setdefault(part.name, [])
            targets.append(Target(ops, matrix, first, part.rows))
            outputs = part.module_outputs
            self.parameters[f"{part.name}.weight"] = matrix_parameter((outputs, inputs), targets)
            if bias:
                write = partial(_write_biases, targets)
                self.parameters[f"{part.name}.bias"] = Parameter((outputs,), write)
            first += part.outputs
        return Product(matrix, None if order is None else order.to(ops.device))

    def _order_of(self, name: str) -> Tensor | None:
        return self._stored[name].order if name in self._stored else None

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
        stored, self._stored = self._stored, {}
        found, missing, unused = self.match([*tensors, *stored])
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
            values = stored[name] if name in stored else tensors[name]
            if problem := _mismatch(name, values, parameter):
                raise ModelLoadError(
                    f"The weights of {model_name} do not fit its config: {problem}"
                )
            if not isinstance(values, StoredMatrix):
                parameter.write(values)
            elif parameter.write_stored:
                parameter.write_stored(values)
            else:
                parameter.write(values.dequantize())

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
    if matrix.format is None:
        ops.write_matrix(matrix, first, values)
        return
    step = quantization.block_outputs(matrix.in_features)
    for start in range(0, len(values), step):
        block = values[start : start + step].to(ops.device)
        rows = rounding.quantize(block, matrix.format)
        ops.write_matrix(matrix, first + start, rows.codes)
        ops.write_scales(matrix, first + start, rows.scales)


def write_bias(matrix: LinearWeight, first: int, values: Tensor) -> None:
    assert matrix.bias is not None
    matrix.bias[first : first + len(values)].copy_(values)


def _write_biases(targets: Sequence[Target], values: Tensor) -> None:
    for target in targets:
        target.write_bias(values)


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else first.equal(second)


def _same(first: object, second: Tensor) -> bool:
    if not isinstance(first, Tensor):
        return False
    is_shared = (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride())
    return is_shared or first.to(second).equal(second)


def _mismatch(name: str, tensor: object, parameter: Parameter) -> str | None:
    if not isinstance(tensor, Tensor | StoredMatrix):
        return f"{name} is a {type(tensor).__name__}, not a tensor."
    if isinstance(tensor, Tensor) and tensor.is_meta:
        return f"{name} is on the meta device, and holds no values."
    if tuple(tensor.shape) != parameter.shape:
        return f"{name} has the shape {tuple(tensor.shape)}, but the model's is {parameter.shape}."
    if isinstance(tensor, StoredMatrix):
        return None
    # An 8-bit float is a quantised code too, whose scale lies elsewhere.
    is_plain = tensor.is_floating_point() and tensor.element_size() > 1
    if not (tensor.dtype == torch.uint8 if parameter.packed else is_plain):
        wanted = "torch.uint8" if parameter.packed else "floating-point numbers of 16 bits or more"
        return f"{name} holds {tensor.dtype}, but the model takes {wanted}."
    return None
