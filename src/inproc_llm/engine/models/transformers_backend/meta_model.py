"""A transformers model on the meta device: its structure, before any memory is taken."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..hf_config import is_known, text_config_of
from ..stored import StoredMatrix
from ..weights import Weights
from .allocator import parameter_bytes
from .model_types import check_config, refusal
from .weight_names import ConvertedTensors, renamer


class MetaModel:
    """A transformers model that is built on the meta device, and so has no weights yet.

    Unlike `from_pretrained`, this prints nothing and leaves torch's defaults and RNG alone.
    """

    def __init__(
        self,
        config: Any,
        max_context: int | None,
        trusted_folder: Path | None = None,
        model_class: type[PreTrainedModel] | None = None,
    ) -> None:
        """The code is `model_class`, or transformers' own, or else that in `trusted_folder`."""
        text_config = text_config_of(config)
        check_config(text_config)
        self.rename = renamer(wrapped=text_config.model_type != config.model_type)
        self.config = config = _private_config(text_config, max_context)
        remote = trusted_folder is not None and not is_known(config.model_type)
        if remote:
            config.name_or_path = str(trusted_folder)
        try:
            with torch.device("meta"):
                if model_class is None:
                    self.module = AutoModelForCausalLM.from_config(config, trust_remote_code=remote)
                else:
                    self.module = model_class(config)
        except Exception as error:  # transformers raises many kinds.
            reason = str(error).partition("\n")[0]
            raise refusal(config, f"it cannot be built as a language model ({reason})") from error
        self.module.eval().requires_grad_(False)
        self.config = self.module.config
        self.is_stock = type(self.module).__module__.startswith("transformers.models.")
        self.has_lm_head = True

    def weight_bytes(
        self,
        dtype: torch.dtype,
        quantize: str | None = None,
        matrices: Mapping[str, StoredMatrix] | None = None,
    ) -> dict[str, int]:
        """The memory that each parameter will take. `matrices` are a checkpoint's."""
        stored = matrices and ConvertedTensors({}, matrices, self.module, self.rename).matrices
        return parameter_bytes(self.module, Weights(quantize, stored), dtype)

    def adopt(
        self, stored: Mapping[str, Tensor], matrices: Mapping[str, StoredMatrix]
    ) -> ConvertedTensors:
        """The stored tensors and quantised matrices in the module's names and layouts.

        Tied parameters are untied if the checkpoint holds different values for them. If it has no
        language-model head, the embedding stands in, so that a step is the same for every model.
        """
        tensors = ConvertedTensors(stored, matrices, self.module, self.rename)
        first_names: dict[int, str] = {}
        for name, parameter in list(self.module.named_parameters(remove_duplicate=False)):
            first = first_names.setdefault(id(parameter), name)
            if first != name and _differ(tensors, first, name):
                path, _, leaf = name.rpartition(".")
                own = nn.Parameter(parameter.clone(), requires_grad=False)
                setattr(self.module.get_submodule(path), leaf, own)
        self._stand_in_for_head({*tensors, *tensors.matrices})
        return tensors

    def _stand_in_for_head(self, stored_names: set[str]) -> None:
        head, embedding = self.module.get_output_embeddings(), self.module.get_input_embeddings()
        if not isinstance(head, nn.Linear) or head.weight.shape != embedding.weight.shape:
            return
        own = {id(parameter) for parameter in head.parameters()}
        named = self.module.named_parameters(remove_duplicate=False)
        if not any(id(parameter) in own and name in stored_names for name, parameter in named):
            head.weight, self.has_lm_head = embedding.weight, False
            head.register_parameter("bias", None)

    def compute_buffers(self) -> None:
        """Give values to the buffers that no checkpoint holds, such as rotary frequencies."""
        compute_buffers(self.module, self.module)
        for module in self.module.modules():
            _freeze_rotary(module)
            if isinstance(module, PreTrainedModel):
                # The check behind this warning reads the token ids on the host.
                module.warn_if_padding_and_no_attention_mask = _no_warning  # type: ignore[method-assign]


def _differ(tensors: ConvertedTensors, *pair: str) -> bool:
    if not all(name in tensors or name in tensors.matrices for name in pair):
        return False
    if any(name in tensors.matrices for name in pair):
        return True
    first, second = (tensors[name] for name in pair)
    return not first.equal(second.to(first.device))


def _no_warning(input_ids: Any, attention_mask: Any) -> None:
    pass


def _private_config(config: Any, max_context: int | None) -> Any:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)  # The modules are plain ones, on our matrices.
    config.dtype = None  # Or transformers changes torch's default dtype while it builds.
    config._attn_implementation = config._experts_implementation = "eager"
    config.output_attentions = config.output_hidden_states = False
    config.return_dict = True
    if getattr(config, "output_router_logits", False):
        config.output_router_logits = False
    rotary = getattr(config, "rope_parameters", None) or {}
    for parameters in (rotary, *rotary.values()):  # Some have a set for each layer type.
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            # transformers picks a set by the batch's largest position, so a long request would
            # change its neighbours' rotation under their cached keys. One set serves the engine.
            context = max_context or config.max_position_embeddings
            is_long = context > parameters["original_max_position_embeddings"]
            for kind in ("factor", "mscale"):
                if chosen := parameters.get(f"{'long' if is_long else 'short'}_{kind}"):
                    parameters[f"long_{kind}"] = parameters[f"short_{kind}"] = chosen
    return config


def compute_buffers(module: nn.Module, owner: Any) -> None:
    """Fill the buffers that are not saved. `owner` is the transformers model around `module`."""
    if isinstance(module, PreTrainedModel):
        owner = module
    for child in module.children():
        compute_buffers(child, owner)
    computed = {
        name: _unset_like(buffer)
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set
    }
    if not computed:
        return
    module._buffers.update(computed)
    # The parameters are still on the meta device, where initialising draws no random number.
    with torch.device("cpu"):
        owner._init_weights(module)
    for name, buffer in module.named_buffers(recurse=False):
        if name in computed and buffer.isnan().any():
            where = f"{type(module).__name__}.{name}"
            raise refusal(owner.config, f"its `_init_weights` gives {where} no value")


def _unset_like(buffer: Tensor) -> Tensor:
    if not buffer.is_floating_point():
        return torch.zeros_like(buffer, device="cpu")
    # Whatever torch's default dtype was when the module was built.
    return torch.full_like(buffer, torch.nan, dtype=torch.float32, device="cpu")


def _freeze_rotary(module: Any) -> None:
    """Skip the update of the frequencies on each call. Within the context it changes nothing."""
    kinds = getattr(module, "rope_type", None)
    if isinstance(kinds, dict):
        module.rope_type = dict.fromkeys(kinds, "default")
    elif kinds in ("dynamic", "longrope"):
        module.rope_type = "default"
