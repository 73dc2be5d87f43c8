"""On-policy rollouts for TRL's `GRPOTrainer`. It needs only the trainer that it is handed."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..engine.loader.adapters import find_peft_model
from ..engine.loader.fingerprint import tensor_digest
from ..engine.loader.merged import is_lora_tensor
from ..errors import InvalidRequestError, UnsupportedModelError
from ..llm import LLM
from ..utils import checks

__all__ = ["rollout_func"]

# An option that is left unset would come from the checkpoint's generation_config.json.
_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
}
# These say how transformers computes, and change no token.
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "cache_implementation", "use_cache")
_SAVED_MODULE = re.compile(r"\.modules_to_save\.([^.]+)\.")


def rollout_func(
    llm: LLM, *, lora_name: str = "policy", sleep: bool = False
) -> Callable[[list[Any], Any], dict[str, Any]]:
    """A function for `GRPOTrainer(rollout_func=...)` that samples the trainer's policy on `llm`.

    It first gives `llm` whatever has changed of the trainer's weights, or of its adapter.

    lora_name: The name under which `llm` holds the adapter of a PEFT model.
    sleep: Put `llm` to sleep between rollouts, so that the GPU's memory is the trainer's.
    """
    if not isinstance(llm, LLM):
        raise checks.invalid("llm", "an LLM", llm)
    if not isinstance(lora_name, str) or not lora_name:
        raise checks.invalid("lora_name", "a name", lora_name)
    sleep = checks.flag("sleep", sleep)
    policy = _Policy(llm, lora_name)

    def rollouts(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        _check_trainer(trainer)
        options = _sampling_options(trainer.generation_kwargs)
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if images:
            raise InvalidRequestError("A prompt has an image, and rollouts take text only.")
        if sleep:
            llm.sync.wake()
        # The trainer has already repeated each prompt. The prefix cache shares their work.
        replies = llm.sync.generate_batch(
            prompt_ids,
            lora=policy.sync(trainer.model),
            # The trainer seeds this generator for each process, and restores it on resuming.
            seed=int(torch.randint(2**62, (), device="cpu")),
            logprobs=0,
            logprobs_mode="processed",
            progress=False,
            **options,
        )
        if sleep:
            llm.sync.sleep()
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [reply.token_ids for reply in replies],
            "logprobs": [[entry.logprob for entry in reply.logprobs or ()] for reply in replies],
        }

    return rollouts


class _Policy:
    """Keeps an `LLM` equal to a model that is being trained.

    It goes by the weights and not by the trainer's step, which a resumed run repeats, and which
    stays as it is when the best checkpoint is loaded.
    """

    def __init__(self, llm: LLM, lora_name: str) -> None:
        self._llm, self._lora_name = llm, lora_name
        self._synced: tuple[object, str] | None = None
        """The model's version and the engine's weights after the last update."""

    def sync(self, model: Any) -> Any:
        """Returns the `lora` option under which the `LLM` answers as `model` does."""
        if find_peft_model(model) is None:
            self._update(model, dict(model.named_parameters()))
            return False
        # A base that either side holds as a quantiser left it cannot be copied.
        runtime = self._llm._runtime
        is_quantized = getattr(model, "hf_quantizer", None) is not None or bool(
            runtime.info.quantization and not runtime.settings.quantize
        )
        try:
            self._llm.sync.load_lora(self._lora_name, model)
        except UnsupportedModelError as error:  # It changes experts, an embedding or the base.
            if not hasattr(model, "merge_adapter"):
                raise UnsupportedModelError(
                    f"`load_lora` does not take this adapter, and a {type(model).__name__} cannot "
                    "merge it for the rollouts. Give the trainer a PeftModel."
                ) from error
            if is_quantized or model.active_peft_config.peft_type != "LORA":
                raise
            _check_untied(model)
            self._update(model, dict(model.named_parameters()), merge=True)
            return False
        base = _without_lora(dict(model.named_parameters()))
        if not is_quantized:
            self._update(model, base)
        elif trained := [name for name, one in base.items() if one.requires_grad]:
            raise UnsupportedModelError(
                f"{trained[0]} is trained beside the adapter, but a quantised base cannot be "
                "copied for the rollouts. Freeze it."
            )
        return self._lora_name

    def _update(self, model: Any, watched: Mapping[str, Any], merge: bool = False) -> None:
        """Copy the model's weights if any of `watched` has changed, or if the engine's have."""
        engine, version = self._llm._runtime.engine, _version(watched)
        if self._synced == (version, engine.weights_id):
            return
        with contextlib.ExitStack() as stack:
            if merge:
                stack.callback(model.unmerge_adapter)
                model.merge_adapter()
            self._llm.sync.update_weights(_weights(model))
        self._synced = (version, engine.weights_id)


def _version(parameters: Mapping[str, Any]) -> list[object]:
    """Changes when any of them does. Optimisers can write past torch's own count of changes."""
    return [
        tensor_digest(one) if one.requires_grad else (one.data_ptr(), one._version)
        for one in parameters.values()
    ]


def _weights(model: Any) -> dict[str, Any]:
    """The state dict, without PEFT's tensors and the saved modules of a reference adapter."""
    if not hasattr(model, "get_base_model"):
        return _without_lora(model.state_dict())
    # With `cast_lm_head_to_fp32` the trainer puts the head on PEFT's wrapper a second time.
    return {
        name: tensor
        for name, tensor in _without_lora(model.get_base_model().state_dict()).items()
        if not (saved := _SAVED_MODULE.search(name)) or saved[1] in model.active_adapters
    }


def _without_lora(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not is_lora_tensor(name) and ".trainable_tokens_" not in name
    }


def _check_untied(model: Any) -> None:
    """The trainer itself refuses an adapter on the head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if hasattr(embedding, "lora_embedding_A") and embedding.weight is head.weight:
        raise UnsupportedModelError(
            "The adapter is on an embedding that is tied to the head, so merging it for the "
            "rollouts would change both. Leave the embedding out of target_modules."
        ) from None


def _check_trainer(trainer: Any) -> None:
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    reasons = {
        "use_vllm=True": trainer.use_vllm and "that would load a second engine",
        "tools or environment_factory": (trainer.tools or trainer.environment_factories)
        and "the trainer would generate the later turns itself",
        "FSDP or ZeRO-3": (trainer.is_fsdp_enabled or (deepspeed and deepspeed.zero_stage == 3))
        and "no process holds whole weights",
    }
    for setting, reason in reasons.items():
        if reason:
            raise InvalidRequestError(f"These rollouts do not work with {setting}: {reason}.")


def _sampling_options(generation_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Our options for the arguments that the trainer would give to transformers' `generate`."""
    given = {name: value for name, value in generation_kwargs.items() if value is not None}
    ends = given.pop("eos_token_id", [])
    options = {
        **_NEUTRAL,
        **{ours: given.pop(name) for name, ours in _RENAMED.items() if name in given},
        "ignore_eos": True,  # The trainer's end tokens count, and no others.
        "stop_token_ids": [ends] if isinstance(ends, int) else ends,
        "logit_bias": dict.fromkeys(given.pop("suppress_tokens", ()), -math.inf),
    }
    if not given.pop("do_sample", False):
        options["temperature"] = 0.0
    if unknown := [name for name in given if name not in _WITHOUT_EFFECT]:
        known = ", ".join([*_RENAMED, "do_sample", "eos_token_id", "suppress_tokens"])
        raise InvalidRequestError(
            f"These rollouts cannot honour {', '.join(unknown)} in generation_kwargs. They take "
            f"{known}."
        )
    return options
