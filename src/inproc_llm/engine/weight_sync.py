"""What a training loop asks of a running engine: new weights, sleep and wake."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import threading
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from ..errors import EngineClosedError, InvalidRequestError, LLMError
from ..utils import checks
from .core import Loop
from .engine import Engine
from .loader.fingerprint import tensor_digest
from .memory import format_bytes
from .models.weights import Weights
from .runner.model_runner import Runner


class Upkeep:
    """The public methods may be called from any thread. Their work is done on the engine's.

    `digests` has one for each weight. `variant` says what else makes equal weights answer
    differently, such as the dtype.
    """

    def __init__(
        self, engine: Engine, weights: Weights, digests: Mapping[str, bytes], variant: str
    ) -> None:
        self._engine = engine
        self._weights: Weights | None = weights
        self._digests = dict(digests)
        self._variant = variant
        self.weights_id = self._identify()
        """The same for the same weights, in any process."""
        self.updates = 0
        self._lock = threading.RLock()
        self._sleeps: set[Future[None]] = set()  # Those that no wake or cancel has undone.
        self._released = False
        self._parked: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._deferred: list[dict[str, Tensor]] = []  # Updates that came while parked.

    def update_weights(self, state_dict: Mapping[str, Any]) -> Future[None]:
        self._engine.check_open()
        self._check(state_dict)
        tensors = dict(state_dict)
        _wait_for(tensors.values())  # An optimiser's step may still be writing them.
        return self._engine.call(lambda loop: self._update(loop, tensors), after="running")

    def sleep(self) -> Future[None]:
        """New requests are refused from now on, unless the future is cancelled or fails."""
        with self._lock:
            self._engine.check_open()
            self._engine.asleep = True
            future = self._engine.call(self._park, after="accepted")
            self._sleeps.add(future)
        future.add_done_callback(self._undo_unless_done)
        return future

    def wake(self) -> Future[None]:
        with self._lock:
            undone = set(self._sleeps)
            return self._engine.call(
                lambda loop: self._wake(loop, undone), after="accepted" if undone else None
            )

    def close(self) -> None:
        """Let go of the weights. The engine has been closed."""
        held = [weakref.ref(tensor) for tensor in self._weights.tensors] if self._weights else []
        self._weights, self._parked, self._deferred = None, [], []
        # Some imports leave their callers' frames, here the loader's, in a reference cycle.
        if any(tensor() is not None for tensor in held):
            gc.collect()
        torch.cuda.empty_cache()

    def _check(self, state_dict: Any) -> None:
        if not isinstance(state_dict, Mapping) or not state_dict:
            wanted = "a dict from names to tensors, such as `model.state_dict()`"
            raise checks.invalid("state_dict", wanted, state_dict)
        for name, value in state_dict.items():
            if not isinstance(name, str):
                raise checks.invalid("Each name in state_dict", "a string", name)
            if getattr(value, "is_sparse", False) or hasattr(value, "full_tensor"):
                raise InvalidRequestError(f"{name} is sparse or sharded. Give a plain tensor.")
        try:
            if self._weights is not None:
                self._weights.check_update(state_dict)
        except InvalidRequestError as error:
            raise error.with_traceback(None) from None  # Its frames would hold the weights.

    def _update(self, loop: Loop, given: dict[str, Tensor]) -> None:
        weights = loop.model.weights
        tensors = {name: given[name] for name in weights.match(given)[0]}
        digests = {}
        for name, tensor in tensors.items():
            ours = weights.rename(name) or name
            digests[weights.aliases.get(ours, ours)] = tensor_digest(tensor)
        if self._parked:  # The device may be full: that is what sleep is for.
            copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            needed = [old for old in self._deferred if not old.keys() <= copies.keys()]
            self._deferred = [*needed, copies]
        else:
            self._write(loop, tensors)
        loop.pool.forget_prefixes()
        if digests.keys() <= self._digests.keys():
            self._digests |= digests
        else:
            # Fused and separate experts overlap under different names: only the history tells.
            self._digests = {f"{self.weights_id} {name}": value for name, value in digests.items()}
        self.updates += 1
        self.weights_id = self._identify()

    def _write(self, loop: Loop, tensors: dict[str, Tensor]) -> None:
        weights = loop.model.weights
        try:
            for name, parameter in weights.match(tensors)[0].items():
                parameter.write(tensors[name])
            _wait_for(weights.tensors)  # The caller may change its tensors once this returns.
        except Exception as error:
            self._engine.fail(
                f"A weight update failed midway ({error!r}), which left old and new weights "
                "mixed. Load the model again."
            )

    def _park(self, loop: Loop) -> None:
        tensors = [tensor for runner in _runners(loop) for tensor in runner.model.weights.tensors]
        if loop.drafter is not None:
            loop.drafter.free_memory()
        loop.pool.shrink()
        loop.runner.cache.release()
        self._released = True
        # Emptying the storages leaves every tensor and view that the model holds in place.
        for storage in device_storages(tensors):
            if storage.nbytes():
                host = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
                storage.resize_(0)
                self._parked.append((storage, host))
        torch.cuda.empty_cache()

    def _undo_unless_done(self, sleep: Future[None]) -> None:
        if sleep.cancelled() or sleep.exception() is not None:
            with contextlib.suppress(EngineClosedError):
                self._engine.call(lambda loop: self._wake(loop, {sleep}))

    def _wake(self, loop: Loop, undone: set[Future[None]]) -> None:
        with self._lock:
            self._sleeps -= undone
            if self._sleeps:  # A later sleep stands.
                return
        if self._released:
            self._unpark(loop)
            for runner in _runners(loop):
                runner.prepare()
            self._released = False
        with self._lock:
            self._engine.asleep = bool(self._sleeps)

    def _unpark(self, loop: Loop) -> None:
        try:
            for storage, host in self._parked:
                storage.resize_(host.nbytes())
        except torch.OutOfMemoryError:
            for storage, _ in self._parked:
                storage.resize_(0)
            torch.cuda.empty_cache()
            needed = format_bytes(sum(host.nbytes() for _, host in self._parked))
            raise LLMError(
                f"The device has no room for the {needed} of weights, so the engine is still "
                "asleep. Free some memory, and call `wake()` again."
            ) from None
        for storage, host in self._parked:
            storage.copy_(host)
        deferred, self._parked, self._deferred = self._deferred, [], []
        for tensors in deferred:
            self._write(loop, tensors)

    def _identify(self) -> str:
        digest = hashlib.blake2b(self._variant.encode(), digest_size=16)
        for name in sorted(self._digests):
            digest.update(name.encode() + self._digests[name])
        return digest.hexdigest()


def device_storages(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    """The memory that sleep gives back."""
    return [tensor.untyped_storage() for tensor in tensors if tensor.device.type != "cpu"]


def _runners(loop: Loop) -> list[Runner]:
    return [loop.runner, *(loop.drafter.runners if loop.drafter else ())]


def _wait_for(tensors: Iterable[Tensor]) -> None:
    """Wait for this thread's work on their GPUs. The engine and its callers have a stream each."""
    for device in {tensor.device for tensor in tensors if getattr(tensor, "is_cuda", False)}:
        torch.cuda.current_stream(device).synchronize()
