"""What an adapter changes in a vision tower. No slot holds that, so it can only be merged."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from torch import Tensor

from ...errors import ModelLoadError
from .edits import Edit, add_to, merge_matrix, replace_with, wide
from .peft import LoraModule, PeftAdapter, without_base_layer

TOWER_NAME = re.compile(r"(?<![^.])(visual|vision_\w+|embed_vision|multi_modal_\w+|connector)\.")
"""Found in the name of every tensor of a tower, in any family."""


def tower_digest(peft: PeftAdapter) -> str | None:
    """Of all that the adapter does to a tower. None if it does nothing."""
    modules, whole = _tower_part(peft)
    if not modules and not whole:
        return None
    contents: list[tuple[object, Tensor | None]] = sorted(whole.items())
    for path, module in sorted(modules.items()):
        label = path, peft.scale(path, len(module.a))
        contents += [(label, one) for one in (module.a, module.b, module.magnitudes, module.bias)]
    digest = hashlib.sha256()
    for name, tensor in contents:
        if tensor is not None:
            digest.update(f"{name} {tuple(tensor.shape)}".encode())
            digest.update(_copy(tensor).numpy().data)
    return digest.hexdigest()[:32]


class TowerEdits:
    """Merges an adapter into a tower's weights. It has copies, since a live adapter trains on."""

    def __init__(
        self, peft: PeftAdapter, digest: str, own_name: Callable[[str], str | None]
    ) -> None:
        """`own_name` gives the tower's name for a parameter."""
        self.digest, self._source = digest, peft.source
        self._edits: defaultdict[str, list[tuple[tuple[int, ...], Edit]]] = defaultdict(list)

        def add(path: str, shape: tuple[int, ...], edit: Edit) -> None:
            self._edits[own_name(without_base_layer(path)) or path].append((tuple(shape), edit))

        modules, whole = _tower_part(peft)
        for name, tensor in whole.items():
            add(name, tensor.shape, partial(replace_with, tensor.detach().to("cpu", copy=True)))
        for path, module in modules.items():
            scale, shape = peft.scale(path, len(module.a)), (len(module.b), module.a.shape[1])
            if module.bias is not None:
                add(f"{path}.bias", shape[:1], partial(add_to, scale * _copy(module.bias)))
            magnitudes = None if module.magnitudes is None else _copy(module.magnitudes)
            own = replace(
                module, a=_copy(module.a), b=_copy(module.b), magnitudes=magnitudes, bias=None
            )
            shape = shape[::-1] if module.is_embedding else shape
            add(f"{path}.weight", shape, partial(merge_matrix, own, scale))

    def check_names(self, names: Collection[str]) -> None:
        if unknown := [name for name in self._edits if name not in names]:
            raise ModelLoadError(
                f"{self._source} does not fit its base: the vision tower lacks {unknown[0]}."
            )

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        for shape, edit in self._edits.get(name, ()):
            if shape != tensor.shape:
                raise ModelLoadError(
                    f"{self._source} does not fit its base: it has {name} in the shape {shape}, "
                    f"but the vision tower's is {tuple(tensor.shape)}."
                )
            tensor = edit(tensor)
        return tensor


def _tower_part(peft: PeftAdapter) -> tuple[dict[str, LoraModule], dict[str, Tensor]]:
    """Names such as `q_proj` also match a tower's layers, whose B stays zero without images."""
    modules = {
        path: module
        for path, module in peft.modules.items()
        if TOWER_NAME.search(f"{path}.")
        and (module.magnitudes is not None or module.bias is not None or _is_trained(module))
    }
    return modules, {name: one for name, one in peft.whole.items() if TOWER_NAME.search(name)}


def _is_trained(module: LoraModule) -> bool:
    return bool(module.a.any() and module.b.any())


def _copy(tensor: Tensor) -> Tensor:
    return wide(tensor.detach()).contiguous()
