"""From a checkpoint's tensor names and layouts to those of a transformers module."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ....errors import ModelLoadError, UnsupportedModelError
from ..stored import StoredMatrix, expert_modules

Rename = Callable[[str], str | None]

# Where a model that also sees images keeps its language model, on disk and in memory.
_TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "text_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "language_model.": "model.",
    "lm_head.": "lm_head.",
    "score.": "score.",
    "model.embed_tokens": "model.embed_tokens",
    "model.per_layer_": "model.per_layer_",
    "model.layers.": "model.layers.",
    "model.norm.": "model.norm.",
    "model.rotary_emb": "model.rotary_emb",
}
# Constants that older checkpoints kept.
_CONSTANTS = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")
_EXPERT_NUMBER = re.compile(r"\.(\d+)\.\w+\.weight$")


def renamer(*, wrapped: bool) -> Rename:
    """Gives the language model's name for a tensor, or None for one that it has no use for."""

    def rename(name: str) -> str | None:
        if name.endswith(_CONSTANTS):
            return None
        if not wrapped:
            return name
        for prefix, own_prefix in _TEXT_PREFIXES.items():
            if name.startswith(prefix):
                return own_prefix + name.removeprefix(prefix)
        return None

    return rename


def with_decoder_prefix(rename: Rename, module: Any) -> Rename:
    """Also takes the names of the decoder alone, as an `AutoModel` and its adapters have them."""
    prefix, inner = module.base_model_prefix, module.base_model._modules.keys() - module._modules

    def prefixed(name: str) -> str | None:
        own = rename(name)
        return f"{prefix}.{own}" if own and own.partition(".")[0] in inner else own

    return prefixed


class ConvertedTensors(Mapping[str, Tensor]):
    """Applies transformers' own table of conversions, to one tensor at a time, on demand."""

    def __init__(
        self,
        stored: Mapping[str, Tensor],
        matrices: Mapping[str, StoredMatrix],
        module: Any,
        rename: Rename,
    ) -> None:
        self._stored = stored
        self._plain: dict[str, str] = {}
        self._converted: dict[str, tuple[Any, str]] = {}
        """For a name, its converter and the first of the names which that converter makes."""
        self._inputs: dict[str, list[tuple[str, str]]] = {}
        """For such a first name, the stored tensors it needs and the pattern that each matched."""
        transforms = get_model_conversion_mapping(module)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        wanted = module.state_dict()
        for key in sorted([*stored, *matrices], key=dot_natural_key):
            if (name := rename(key)) is None:
                continue
            pattern = None
            if name not in wanted:
                name, pattern = rename_source_key(
                    name, renamings, converters, module.base_model_prefix, wanted
                )
            if pattern is None or name not in wanted:
                if name in wanted or not _is_dispensable(name, module):
                    self._plain[name] = key
                continue
            self._inputs.setdefault(name, []).append((key, pattern))
        for name, inputs in self._inputs.items():
            converter = by_pattern[inputs[0][1]]
            if any(key in matrices for key, _ in inputs):
                # Stacking would expand quantised experts, so they stay apart.
                self._plain |= {_expert_name(name, converter, *one): one[0] for one in inputs}
                continue
            for target in converter.target_patterns:
                made = name.replace(converter.target_patterns[0], target)
                self._converted[made] = converter, name
        self.matrices = {
            name: matrices[key] for name, key in self._plain.items() if key in matrices
        }
        """The quantised matrices, which are not among the tensors, under the module's names."""
        self._plain = {name: key for name, key in self._plain.items() if key not in matrices}
        # Converters read parameters' shapes, and by then the module's own have been replaced.
        self._module = copy.deepcopy(module) if self._converted else module

    def __getitem__(self, name: str) -> Tensor:
        if name in self._plain:
            return self._stored[self._plain[name]]
        converter, first_name = self._converted[name]
        converter = copy.deepcopy(converter)
        for key, pattern in self._inputs[first_name]:
            converter.add_tensor(first_name, key, pattern, self._stored[key])
        try:
            made = converter.convert(first_name, model=self._module, config=self._module.config)
        except RuntimeError as error:
            raise ModelLoadError(
                f"Some of the weights that make up {name} are missing or misshapen: {error}"
            ) from error
        tensor: Tensor = made[name][0] if isinstance(made[name], list) else made[name]
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._plain or name in self._converted

    def __iter__(self) -> Iterator[str]:
        return iter(self._plain | self._converted)

    def __len__(self) -> int:
        return len(self._plain | self._converted)


def _expert_name(stack: str, converter: Any, key: str, pattern: str) -> str:
    """Our name for a stored tensor that is one expert's projection, such as Mixtral's `w1`."""
    number = _EXPERT_NUMBER.search(key)
    modules = expert_modules(stack, int(number[1])) if number else []
    only_stacks = all(type(step) in (MergeModulelist, Concatenate) for step in converter.operations)
    if not only_stacks or len(modules) != len(converter.source_patterns):
        raise UnsupportedModelError(
            f"transformers rearranges {key} as it loads it, which cannot be done to quantised "
            "weights. Load the unquantised model, with quantize='int4' or 'int8'."
        )
    return f"{modules[converter.source_patterns.index(pattern)]}.weight"


def _is_dispensable(name: str, module: Any) -> bool:
    patterns = module._keys_to_ignore_on_load_unexpected or ()
    return any(re.search(pattern, name) for pattern in patterns)
