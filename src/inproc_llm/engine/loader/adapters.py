"""Reads a PEFT adapter from a folder, from the hub or from a live model."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidRequestError, ModelLoadError
from ...utils import checks
from ..lora.peft import PeftAdapter, check_config, parse_adapter
from .files import ModelFiles

CONFIG_FILE = "adapter_config.json"


def read_adapter(source: Any, token: Any) -> PeftAdapter:
    """The tensors of a live model are not copied."""
    if isinstance(source, str | os.PathLike):
        return adapter_from_files(ModelFiles(source, None, token))
    if (model := find_peft_model(source)) is None:
        raise checks.invalid("An adapter", "a PEFT folder, a hub id or a PEFT model", type(source))
    return adapter_from_model(model)


def adapter_from_files(files: ModelFiles) -> PeftAdapter:
    if not (config := files.read_json(CONFIG_FILE)):
        inner = sorted(files.folder.glob(f"*/{CONFIG_FILE}"))
        hint = f" Did you mean {inner[-1].parent}?" if inner else ""
        raise ModelLoadError(f"{files.name} has no {CONFIG_FILE}, so it is not an adapter.{hint}")
    check_config(files.name, config)
    return parse_adapter(files.name, config, dict(files.adapter_tensors()))


def find_peft_model(model: Any) -> Any:
    """The model that has adapters, inside what DDP and `torch.compile` put around it, or None."""
    while isinstance(model, torch.nn.Module):
        inner = model._modules.get("_orig_mod", model._modules.get("module"))
        if inner is None:
            break
        model = inner
    # Older PEFT leaves its config on the result of `merge_and_unload()`.
    has_config = isinstance(model, torch.nn.Module) and getattr(model, "peft_config", None)
    return model if has_config and _active_adapters(model) is not None else None


def _active_adapters(model: Any) -> list[str] | None:
    """None if it has no layer of PEFT's.

    transformers' method of this name raises for the model that `get_peft_model` has wrapped.
    """
    # The wrapper of a saved module lists only the adapters that save it.
    modules = (module for module in model.modules() if "modules_to_save" not in module._modules)
    found = (getattr(module, "active_adapters", None) for module in modules)
    return next((names for names in found if isinstance(names, list)), None)


def adapter_from_model(model: Any) -> PeftAdapter:
    """The active adapter of a `PeftModel`, or of a transformers model that has PEFT's layers."""
    active = _active_adapters(model) or []
    if len(active) != 1:
        raise InvalidRequestError(
            f"This model's active adapters are {active}. Choose one with `set_adapter`."
        )
    [name] = active
    source = f"The PEFT model's adapter {name!r}"
    config = model.peft_config[name].to_dict()
    config["peft_type"] = getattr(config["peft_type"], "value", config["peft_type"])
    check_config(source, config)
    found = _LiveAdapter(name, config.get("bias", "none"))
    found.visit(model, "")
    for key, tensor in found.tensors.items():
        if hasattr(tensor, "full_tensor"):
            raise InvalidRequestError(f"{key} is sharded. Save the adapter, and give its folder.")
    tensors = {key: tensor.detach() for key, tensor in found.tensors.items()}
    return parse_adapter(source, config, tensors, found.scales)


class _LiveAdapter:
    """Collects the tensors that `save_pretrained` would write, under the same names.

    PEFT's own `get_peft_model_state_dict` takes time that grows with the square of the layers.
    """

    def __init__(self, name: str, bias: str) -> None:
        self._name, self._bias = name, bias
        self.tensors: dict[str, Tensor] = {}
        self.scales: dict[str, float] = {}

    def visit(self, module: Any, prefix: str, is_adapted: bool = False) -> None:
        name, children = self._name, module._modules
        has_bias = module._parameters.get("bias") is not None
        if has_bias and (self._bias == "all" or (self._bias == "lora_only" and is_adapted)):
            self.tensors[f"{prefix}bias"] = module.bias
        if name in (children.get("modules_to_save") or ()):
            saved = module.modules_to_save[name].state_dict()
            self.tensors |= {prefix + key: tensor for key, tensor in saved.items()}
            return
        # A tied head's wrapper only refers to the embedding's tokens.
        if name in (children.get("trainable_tokens_delta") or ()) and not module.tied_adapter:
            self.tensors[f"{prefix}trainable_tokens_delta"] = module.trainable_tokens_delta[name]
        is_adapted = "lora_A" in children and name in module.scaling
        if is_adapted:
            self._add_lora(module, prefix)
        for key, child in children.items():
            if child is not None and not key.startswith(("lora_", "modules_to_save")):
                self.visit(child, f"{prefix}{key}.", is_adapted)

    def _add_lora(self, module: Any, prefix: str) -> None:
        self.scales[prefix[:-1]] = float(module.scaling[self._name])
        for key in module.adapter_layer_names:
            if self._name not in (by_adapter := getattr(module, key)):
                continue
            own = by_adapter[self._name]
            if isinstance(own, Tensor):
                self.tensors[prefix + key] = own
            else:
                self.tensors |= {f"{prefix}{key}.{n}": x for n, x in own.named_parameters()}
