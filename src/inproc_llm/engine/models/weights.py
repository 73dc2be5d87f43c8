"""A model's weights under their Hugging Face names, whatever layout the back end keeps them in."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ...errors import InvalidRequestError, ModelLoadError, UnsupportedModelError
from ..ops import Ops, rounding
from ..ops.formats import QuantFormat
from ..ops.types import LinearWeight, Norm
from .linear import Linear, Part, Product
from .parameters import Parameter, Target, bias_parameter, matrix_parameter
from .stored import StoredMatrix

logger = logging.getLogger(__name__)


class Weights:
    """Allocates a model's weights, empty, and remembers which checkpoint tensor goes where."""

    def __init__(
        self, quantize: str | None = None, stored: Mapping[str, StoredMatrix] | None = None
    ) -> None:
        """`stored` has a checkpoint's quantised matrices, under our names for their parameters."""
        self._quantize, self._stored = quantize, dict(stored or {})
        self._fixed = {name: matrix.format for name, matrix in self._stored.items()}
        """What only the checkpoint's quantiser can make, and so no update can replace."""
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
        self.formats: Counter[QuantFormat] = Counter()
        """How many weights are kept in each quantised format."""
        self.is_rounded = False
        """Whether `quantize` has found a matrix to take."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def is_quantized(self) -> bool:
        return bool(self.formats)

    # Allocating

    def format_of(self, name: str, is_vocabulary: bool = False) -> QuantFormat | None:
        """The format of a parameter: the checkpoint's, or else the one that `quantize` gives."""
        if stored := self._stored.get(name):
            # Looking a token up cannot undo act-order, so such a matrix is expanded.
            return None if is_vocabulary and stored.order is not None else stored.format
        self.is_rounded = self._quantize is not None
        return rounding.format_at_load(self._quantize, is_vocabulary)

    def common_format(self, names: Sequence[str]) -> QuantFormat | None:
        """The format of experts that are to share one matrix, which has no act-order."""
        format = self.format_of(names[0])
        for name in names:
            if self._order_of(name) is not None:
                raise UnsupportedModelError(f"The expert {name} is quantised with act-order.")
            if self.format_of(name) != format:
                raise UnsupportedModelError(
                    f"The experts {names[0]} and {name} are stored in different formats."
                )
        return format

    def new_matrix(
        self, ops: Ops, outputs: int, inputs: int, bias: bool, format: QuantFormat | None
    ) -> LinearWeight:
        """Allocate a matrix. The caller adds the `parameters` that write to it."""
        if format is None:
            matrix = ops.new_matrix(outputs, inputs, bias)
        else:
            matrix = ops.new_quantized_matrix(outputs, inputs, bias, format)
            self.formats[format] += outputs * inputs
        self.tensors += matrix.tensors
        return matrix

    def vocabulary(self, ops: Ops, name: str, tokens: int, size: int) -> LinearWeight:
        """An embedding or an output matrix, which has a row for each token."""
        key = f"{name}.weight"
        matrix = self.new_matrix(ops, tokens, size, False, self.format_of(key, is_vocabulary=True))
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
        self.linears.append(self.unlisted_linear(ops, parts, inputs, bias, dense))
        return self.linears[-1]

    def unlisted_linear(
        self,
        ops: Ops,
        parts: Mapping[str, int] | Sequence[Part],
        inputs: int,
        bias: bool = False,
        dense: bool = False,
        is_vocabulary: bool = False,
    ) -> Linear:
        """A layer that is not among `linears`: an embedding, or one expert of a stack."""
        if isinstance(parts, Mapping):
            parts = [Part(name, outputs) for name, outputs in parts.items()]
        runs: list[tuple[QuantFormat | None, Tensor | None, list[Part]]] = []
        for part in parts:
            key = f"{part.name}.weight"
            format = None if dense else self.format_of(key, is_vocabulary)
            order = None if format is None else self._order_of(key)
            if not runs or runs[-1][0] != format or not _same_order(runs[-1][1], order):
                runs.append((format, order, []))
            runs[-1][2].append(part)
        return Linear(ops, parts, [self._product(ops, inputs, bias, *run) for run in runs])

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
                self.parameters[f"{part.name}.bias"] = bias_parameter(outputs, targets)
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
        if missing:
            raise ModelLoadError(
                f"{len(missing)} of the weights of {model_name} are missing, such as {missing[0]}."
            )
        if stored:
            # GPTQ's tools give every layer a bias, of zeros if the model has none.
            unused = [n for n in unused if not n.endswith(".bias") or tensors[n].any()]
        if unused and stored:
            raise UnsupportedModelError(
                f"{model_name} has {len(unused)} tensors that would not be used, such as "
                f"{unused[0]}. In a quantised checkpoint they may change what the weights mean."
            )
        if unused:
            logger.warning(
                "%s has %d unused tensors, such as %s.", model_name, len(unused), unused[0]
            )
        for name, parameter in found.items():
            values = stored[name] if name in stored else tensors[name]
            if problem := parameter.mismatch(name, values):
                raise ModelLoadError(
                    f"The weights of {model_name} do not fit its config: {problem}"
                )
            parameter.load(values)

    def check_update(self, tensors: Mapping[str, Tensor]) -> None:
        """Raise unless every tensor fits a parameter. An update may leave parameters out."""
        for name in tensors if self._fixed else ():
            if format := self._fixed_format(name):
                raise InvalidRequestError(
                    f"{name} cannot be updated: the checkpoint has it in {format}, which only its "
                    "quantiser can make. Train an adapter and pass it to `load_lora`, or load the "
                    "unquantised model with quantize='int4' or 'int8', which quantises updates."
                )
        found, _, unused = self.match(tensors)
        if not found:  # Even names that are skipped on purpose must not be all that there is.
            unused = list(tensors)
        if unused:
            raise InvalidRequestError(
                f"The model has no weight named {unused[0]!r} ({len(unused)} unknown in all). "
                f"Use the names of a transformers state dict, like {next(iter(self.parameters))}."
            )
        for name, parameter in found.items():
            if problem := parameter.mismatch(name, tensors[name]):
                raise InvalidRequestError(problem)
        given = {self.rename(name): tensor for name, tensor in tensors.items()}
        for alias, name in self.aliases.items():
            if alias in given and name in given and not _same(given[alias], given[name]):
                raise InvalidRequestError(
                    f"{alias} and {name} differ, but this model ties them. Give only one."
                )

    def _fixed_format(self, given: str) -> QuantFormat | None:
        """The checkpoint's format for a parameter, or for any of its pieces."""
        own = self.rename(given) or given
        own = self.aliases.get(own, own)
        names = (own, *self.pieces.get(own, ()))
        return next((self._fixed[name] for name in names if name in self._fixed), None)


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else first.equal(second)


def _same(first: object, second: Tensor) -> bool:
    if not isinstance(first, Tensor):
        return False
    is_shared = (first.data_ptr(), first.stride()) == (second.data_ptr(), second.stride())
    return is_shared or first.to(second).equal(second)
