"""Reads a PEFT adapter from a folder, from the hub or from a live model."""

from __future__ import annotations

import os
import re
from typing import Any

import torch

from ...errors import InvalidRequestError, ModelLoadError
from ...utils import checks
from ..lora.peft import PeftAdapter, check_config, parse_adapter
from .files import ModelFiles

CONFIG_FILE = "adapter_config.json"
_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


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
            return model if getattr(model, "peft_config", None) else None
        model = inner
    return None


def adapter_from_model(model: Any) -> PeftAdapter:
    """The active adapter of a `PeftModel`, or of a transformers model that has loaded one."""
    from peft import get_peft_model_state_dict  # Whoever holds such a model has imported it.

    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise InvalidRequestError(
            f"This model's active adapters are {active}. Choose one with `set_adapter`."
        )
    [name] = active
    source = f"The PEFT model's adapter {name!r}"
    config = model.peft_config[name].to_dict()
    config["peft_type"] = getattr(config["peft_type"], "value", config["peft_type"])
    check_config(source, config)
    # Not `state_dict`, which would serialise a quantised base.
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    given = {_WRAPPER.sub("", key): tensor.detach() for key, tensor in named}
    tensors = get_peft_model_state_dict(model, given, name, save_embedding_layers=False)
    scales = {
        _WRAPPER.sub("", f"{path}.")[:-1]: float(scaling[name])
        for path, module in model.named_modules()
        if isinstance(scaling := vars(module).get("scaling"), dict) and name in scaling
    }
    return parse_adapter(source, config, tensors, scales)
