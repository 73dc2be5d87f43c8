"""The adapter that an LLM is made from. What slots cannot hold of it is merged into the base."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ...errors import ModelLoadError, UnsupportedModelError
from ..models.weights import Weights
from ..types import Adapter
from .edits import Edit, add_to, merge_matrix, replace_with, wide
from .layout import LoraLayout, listed
from .peft import LoraModule, PeftAdapter

OWN_NAME = "default"


@dataclass(frozen=True)
class OwnAdapter:
    adapter: Adapter
    merged: str | None
    """Names what was merged, if anything. The base model is then gone."""
    changed_base: str | None
    shapes: Mapping[str, tuple[int, float]]
    """These two are the `PeftAdapter`'s."""


def adopt_adapter(
    peft: PeftAdapter, weights: Weights, tensors: Mapping[str, Tensor]
) -> tuple[OwnAdapter, Mapping[str, Tensor]]:
    """The adapter, and what to fill the empty `weights` from in place of the base's `tensors`."""
    layout = LoraLayout(weights)
    layout.warn_of_unused(peft, merges_tower=True)
    edits = _Edits(peft, weights, layout)
    stored = {name: edits.own_name(name) for name in tensors}
    if missed := [name for name in edits.by_name if not edits.is_stored(name, stored)]:
        raise UnsupportedModelError(
            f"{peft.source} changes {listed(missed)}, which has to be merged into plain weights, "
            "but the base holds it quantised. Set its base_model_name_or_path to a plain "
            "checkpoint, and pass `quantize=` if memory is short."
        )
    merged = listed(list(edits.by_name)) if edits.by_name else None
    own = OwnAdapter(layout.pack(OWN_NAME, peft), merged, peft.changed_base, peft.shapes)
    return own, _Edited(tensors, {name: edits.of(own_name) for name, own_name in stored.items()})


class _Edits:
    """What to do to the parameters that slots cannot adapt, under the model's names for them."""

    def __init__(self, peft: PeftAdapter, weights: Weights, layout: LoraLayout) -> None:
        self._peft, self._weights = peft, weights
        self._wholes = {piece: name for name, own in weights.pieces.items() for piece in own}
        self._piece_edits: dict[str, list[Edit]] = {}  # For a checkpoint that stores experts apart.
        self.by_name: defaultdict[str, list[Edit]] = defaultdict(list)
        for name, tensor in peft.whole.items():
            if own := layout.own_name(name):
                self._add(own, tensor.shape, partial(replace_with, tensor))
        for path, rows in peft.token_rows.items():
            if own := layout.own_path(path):
                self._add_token_rows(f"{own}.weight", peft.token_ids(path), rows)
        for path, module in peft.modules.items():
            if (own := layout.own_path(path)) and not layout.takes(path):
                is_matrix = self._shape(f"{own}.weight") is not None
                (self._add_matrix if is_matrix else self._add_experts)(path, own, module)

    def own_name(self, stored: str) -> str:
        name = self._weights.rename(stored) or ""
        return self._weights.aliases.get(name, name)

    def is_stored(self, name: str, stored: Mapping[str, str]) -> bool:
        pieces = [piece for piece in self._weights.pieces.get(name, ()) if piece.endswith("weight")]
        return name in stored.values() or (bool(pieces) and set(stored.values()) >= set(pieces))

    def of(self, name: str) -> list[Edit]:
        return self.by_name.get(name, []) + self._piece_edits.get(name, [])

    def _shape(self, name: str) -> tuple[int, ...] | None:
        weights = self._weights
        holder = weights.pieces[self._wholes[name]] if name in self._wholes else weights.parameters
        return holder[name].shape if name in holder else None

    def _add(self, name: str, shape: tuple[int, ...], edit: Edit) -> None:
        name = self._weights.aliases.get(name, name)
        if (wanted := self._shape(name)) != tuple(shape):
            ours = f"this model's is {wanted}" if wanted else "this model lacks it"
            raise ModelLoadError(
                f"{self._peft.source} does not fit its base: it has {name} in the shape "
                f"{tuple(shape)}, but {ours}."
            )
        self.by_name[name].append(edit)

    def _add_token_rows(self, name: str, token_ids: list[int], rows: Tensor) -> None:
        tokens = (self._shape(self._weights.aliases.get(name, name)) or (0,))[0]
        if len(token_ids) != len(rows) or not all(0 <= token < tokens for token in token_ids):
            raise ModelLoadError(
                f"The trainable_token_indices of {self._peft.source} do not name {len(rows)} of "
                f"the {tokens:,} rows of {name}."
            )
        self._add(name, (tokens, *rows.shape[1:]), partial(_set_rows, token_ids, rows))

    def _add_matrix(self, path: str, own: str, module: LoraModule) -> None:
        scale, shape = self._peft.scale(path, len(module.a)), (len(module.b), module.a.shape[1])
        if module.bias is not None:
            if self._shape(f"{own}.bias") is None:
                raise UnsupportedModelError(
                    f"{self._peft.source} has {path}.lora_B.bias, and its base has no bias there "
                    "to add that to."
                )
            self._add(f"{own}.bias", shape[:1], partial(add_to, scale * module.bias))
        edit = partial(merge_matrix, module, scale)
        self._add(f"{own}.weight", shape[::-1] if module.is_embedding else shape, edit)

    def _add_experts(self, path: str, own: str, module: LoraModule) -> None:
        """Its key does not say which of a module's stacks it adapts, but its shape does."""
        sizes = (len(module.b), module.a.shape[1])
        stacks = {
            name: parameter.shape
            for name, parameter in self._weights.parameters.items()
            if name.rpartition(".")[0] == own and len(parameter.shape) == 3
        }
        # gpt-oss stores each expert transposed, and its second matrix may be square.
        fitting = [name for name, shape in stacks.items() if sizes in (shape[1:], shape[:0:-1])]
        if len(fitting) != 1 or len(module.a) % stacks[fitting[0]][0]:
            raise ModelLoadError(
                f"{self._peft.source} does not fit its base: no weight of that matches {path}."
            )
        name, count = fitting[0], stacks[fitting[0]][0]
        scale = self._peft.scale(path, len(module.a) // count, name.rpartition(".")[2])
        is_transposed = sizes != stacks[name][1:] or (
            sizes[0] == sizes[1] and self._is_transposed(own, stacks)
        )
        update = partial(_expert_update, module, scale, count)
        self._add(name, stacks[name], partial(_merge_experts, update, is_transposed))
        pieces = [piece for piece in self._weights.pieces.get(name, ()) if piece.endswith("weight")]
        for index, piece in enumerate(pieces):
            expert, part = divmod(index, len(pieces) // count)
            self._piece_edits[piece] = [partial(_merge_piece, update, expert, part)]

    @staticmethod
    def _is_transposed(module: str, stacks: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether experts are `[count, inputs, outputs]`, as the gate and up stack shows."""
        gate_up, down = stacks.get(f"{module}.gate_up_proj"), stacks.get(f"{module}.down_proj")
        return bool(gate_up and down and gate_up[2] == 2 * down[1])


class _Edited(Mapping[str, Tensor]):
    """A checkpoint's tensors, each edited as it is read."""

    def __init__(self, tensors: Mapping[str, Tensor], edits: Mapping[str, list[Edit]]) -> None:
        self._tensors, self._edits = tensors, edits

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        for edit in self._edits[name]:
            tensor = edit(tensor)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._edits

    def __iter__(self) -> Iterator[str]:
        return iter(self._edits)

    def __len__(self) -> int:
        return len(self._edits)


def _set_rows(token_ids: list[int], rows: Tensor, base: Tensor) -> Tensor:
    edited = base.to("cpu", copy=True)
    edited[token_ids] = rows.to(edited)
    return edited


def _expert_update(module: LoraModule, scale: float, count: int, expert: int) -> Tensor:
    return scale * wide(module.b[:, expert::count]) @ wide(module.a.chunk(count)[expert])


def _merge_experts(update: Callable[[int], Tensor], is_transposed: bool, base: Tensor) -> Tensor:
    merged = wide(base)
    for expert, own in enumerate(merged.mT if is_transposed else merged):
        own += update(expert)
    return merged


def _merge_piece(update: Callable[[int], Tensor], expert: int, part: int, base: Tensor) -> Tensor:
    return wide(base) + update(expert)[part * len(base) : (part + 1) * len(base)]
