"""Replaces the weights of a loaded model, as a training loop does after each optimiser step."""

from __future__ import annotations

import gc
import hashlib
import json
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidRequestError
from ..settings import Settings
from ..utils import checks
from .loader.fingerprint import tensor_digest
from .loader.heads import MTP_PREFIX
from .loader.load import LoadedModel
from .loader.merged import check_merged, corner, is_lora_tensor
from .loader.wrappers import Unwrapped
from .models.weights import Weights
from .types import Adapter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """Checked tensors, under the bare model's names."""

    tensors: dict[str, Tensor]
    corners: dict[str, Tensor | None]
    """Of those that are a new base for adapters, and not a base with one merged."""
    tower_names: dict[str, str] = field(default_factory=dict)
    """For those that are the vision tower's, its own names."""


class WeightUpdater:
    """Checks and writes new weights, and keeps an id that tells one set of weights from another.

    `prepare` runs on the caller's thread, and `apply` and `resume` on the engine's.
    """

    def __init__(
        self, loaded: LoadedModel, settings: Settings, on_failure: Callable[[str], None]
    ) -> None:
        """`on_failure` is called with the reason when a write fails midway."""
        self._weights: Weights | None = loaded.model.weights
        self._vision = loaded.vision
        self._digests = dict(loaded.info.weight_digests)
        self._corners = dict(loaded.info.weight_corners)
        self._variant = _variant(loaded, settings)
        self._on_failure = on_failure
        self._may_have_mtp = settings.speculate == "auto"
        self._deferred: list[dict[str, Tensor]] = []
        self.weights_id = self._identify()
        self.num_updates = 0

    def prepare(self, given: Any, default: Adapter | None) -> Update:
        """Refuse a state dict that does not fit the model, or wait until it is safe to read.

        `default` is the adapter that requests get unless they name another.
        """
        state_dict = _as_dict(given)
        for name, value in state_dict.items():
            if not isinstance(name, str):
                raise checks.invalid("Each name in state_dict", "a string", name)
            if getattr(value, "is_sparse", False) or hasattr(value, "full_tensor"):
                raise InvalidRequestError(f"{name} is sparse or sharded. Give a plain tensor.")
            if default is not None and is_lora_tensor(name):
                raise InvalidRequestError(
                    f"{name} belongs to a PEFT adapter, and this LLM adds the adapter that it was "
                    f"made from to its weights, so it would count twice. Call `load_lora("
                    f"{default.name!r}, peft_model)` instead, or first unload that adapter."
                )
        try:
            update = self._check(state_dict)
        except InvalidRequestError as error:
            raise error.with_traceback(None) from None  # Its frames would hold the weights.
        if self._may_have_mtp and any(map(MTP_PREFIX.match, update.tensors)):
            self._may_have_mtp = False
            logger.warning(
                "The update's `mtp.*` tensors are left out. An MTP head, if one was loaded, keeps "
                "its weights, which costs speed only. This is not logged again."
            )
        _wait_for(update.tensors.values())  # An optimiser's step may still be writing them.
        return update

    def apply(self, update: Update, *, defer: bool) -> None:
        """Write prepared tensors. With `defer`, keep copies on the host until `resume` instead."""
        weights = self._weights
        assert weights is not None
        self._update_tower(update)
        tensors = {name: update.tensors[name] for name in weights.match(update.tensors)[0]}
        digests = {_own_name(weights, name): tensor_digest(one) for name, one in tensors.items()}
        if defer:
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            needed = [old for old in self._deferred if not old.keys() <= copies.keys()]
            self._deferred = [*needed, copies]
        else:
            self._write(tensors)
        if digests.keys() <= self._digests.keys():
            self._digests |= digests
        else:
            # Fused and separate experts overlap under different names, so the digests no longer
            # describe the weights. The new id depends on the old id and on this update.
            self._digests = {f"{self.weights_id} {name}": value for name, value in digests.items()}
        self._corners |= update.corners
        self.num_updates += 1
        self.weights_id = self._identify()

    def resume(self) -> None:
        """Write the updates that were deferred."""
        deferred, self._deferred = self._deferred, []
        for tensors in deferred:
            self._write(tensors)

    def close(self) -> None:
        """Let go of the weights, once the engine has been closed."""
        held = [weakref.ref(tensor) for tensor in self._weights.tensors] if self._weights else []
        self._weights, self._deferred = None, []
        if self._vision is not None:
            self._vision.close()
        # Some imports leave their callers' frames, here the loader's, in a reference cycle.
        if any(tensor() is not None for tensor in held):
            gc.collect()
        torch.cuda.empty_cache()

    def _check(self, state_dict: dict[str, Any]) -> Update:
        plain = {name: value for name, value in state_dict.items() if not is_lora_tensor(name)}
        unwrapped = Unwrapped(plain, InvalidRequestError)
        tensors, weights = dict(unwrapped), self._weights
        if weights is None:  # The engine has closed, and refuses the update.
            return Update(tensors, {})
        tower_names = self._vision.check_update(tensors) if self._vision else {}
        if rest := {name: one for name, one in tensors.items() if name not in tower_names}:
            weights.check_update(rest)
        own = {given: _own_name(weights, name) for name, given in unwrapped.given_names.items()}
        if len(plain) < len(state_dict):
            check_merged(state_dict, {given: self._corners.get(own[given]) for given in own})
        bases = (given for given in own if ".base_layer." not in given)
        corners = {own[g]: corner(g, plain[g]) for g in bases if own[g] in self._corners}
        return Update(tensors, corners, tower_names)

    def _update_tower(self, update: Update) -> None:
        try:
            for name, own in update.tower_names.items():
                assert self._vision is not None
                self._vision.update(own, update.tensors[name], tensor_digest(update.tensors[name]))
        except Exception as error:
            self._fail(error)

    def _write(self, tensors: dict[str, Tensor]) -> None:
        weights = self._weights
        assert weights is not None
        try:
            for name, parameter in weights.match(tensors)[0].items():
                parameter.write(tensors[name])
            _wait_for(weights.tensors)  # The caller may change its tensors once this returns.
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._on_failure(
            f"A weight update failed midway ({error!r}), which left old and new weights mixed. "
            "Load the model again."
        )

    def _identify(self) -> str:
        digest = hashlib.blake2b(self._variant.encode(), digest_size=16)
        for name in sorted(self._digests):
            digest.update(name.encode() + self._digests[name])
        return digest.hexdigest()


def _own_name(weights: Weights, name: str) -> str:
    own = weights.rename(name) or name
    return weights.aliases.get(own, own)


def _as_dict(given: Any) -> dict[Any, Any]:
    """A state dict, or pairs such as those of `named_parameters()`, as a dict."""
    items = given.items() if isinstance(given, Mapping) else given
    pairs = list(items) if isinstance(items, Iterable) else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        wanted = "names with tensors, such as `model.state_dict()` or `model.named_parameters()`"
        raise checks.invalid("state_dict", wanted, given)
    return dict(pairs)


def _wait_for(tensors: Iterable[Tensor]) -> None:
    """Wait for this thread's work on their GPUs. The engine and its callers have a stream each."""
    for device in {tensor.device for tensor in tensors if getattr(tensor, "is_cuda", False)}:
        torch.cuda.current_stream(device).synchronize()


def _variant(loaded: LoadedModel, settings: Settings) -> str:
    """What, besides their values, decides how the weights answer."""
    config = loaded.info.config.get_text_config()
    rotary = json.dumps(getattr(config, "rope_parameters", None), sort_keys=True, default=str)
    return f"{config.model_type} {rotary} {loaded.model.ops.dtype} {settings.quantize}"
