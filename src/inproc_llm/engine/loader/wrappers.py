"""Tensor names without what torch.compile, DDP, FSDP, checkpointing and PEFT add to them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import LLMError

# These wrappers can stand around any module.
_INNER = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer"
    r"|token_adapter|modules_to_save\.[^.]+)\."
)
_OUTER = re.compile(r"^(module\.|base_model\.model\.)+")
_ADAPTER = re.compile(r"(?<![^.])(lora_|ia3_|lokr_|hada_|vera_|oft_|trainable_tokens_)")
# PEFT keeps the untrained original beside each module that it trains in full.
_SUPERSEDED = ".original_module."


class Renamed(Mapping[str, Any]):
    """Some tensors under other names than they were given. They are read on demand."""

    def __init__(self, tensors: Mapping[str, Any], given_names: dict[str, str]) -> None:
        self._tensors, self.given_names = tensors, given_names

    def __getitem__(self, name: str) -> Any:
        return self._tensors[self.given_names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.given_names

    def __iter__(self) -> Iterator[str]:
        return iter(self.given_names)

    def __len__(self) -> int:
        return len(self.given_names)


class Unwrapped(Renamed):
    """Some tensors under the names that the bare model has for them."""

    def __init__(self, tensors: Mapping[str, Any], error: type[LLMError]) -> None:
        """`error` is the kind to raise if the tensors cannot be those of a bare model."""
        super().__init__(tensors, {})
        for given in tensors:
            if _ADAPTER.search(given):
                raise error(
                    f"{given} belongs to a PEFT adapter, and nothing shows whether the other "
                    "tensors include it. Give the weights of `merge_and_unload()`, or call "
                    "`merge_adapter()` and leave the adapter's own tensors out."
                )
            name = _OUTER.sub("", _INNER.sub("", given))
            if _SUPERSEDED not in given and self.given_names.setdefault(name, given) != given:
                raise error(f"{self.given_names[name]} and {given} are one weight. Give only one.")
