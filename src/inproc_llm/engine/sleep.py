"""Sleep mode: gives the device's memory back between a training loop's rollouts."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from ..errors import EngineAsleepError, LLMError
from .core import EngineCore
from .memory import format_bytes
from .models.base import Network
from .weight_sync import WeightUpdater


class SleepMode:
    """Frees the KV cache and offloads the weights to the host. It runs on the engine thread."""

    def __init__(self, updater: WeightUpdater) -> None:
        self._updater = updater
        self._released = False
        self._offloaded: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    @property
    def weights_offloaded(self) -> bool:
        return bool(self._offloaded)

    def sleep(self, core: EngineCore) -> None:
        """No request may be running."""
        if core.drafter is not None:
            core.drafter.free_memory()
        if core.images is not None:
            core.images.unload(EngineAsleepError("The engine went to sleep during an image."))
        for pool in core.pools.values():
            pool.shrink()
        core.runner.release_memory()
        core.loras.sleep()
        self._released = True
        self._offload_weights(core.runner.models)

    def wake(self, core: EngineCore) -> None:
        if self._released:
            self._restore_weights()
            self._updater.resume()
            core.runner.prepare()
            core.loras.wake()
            self._released = False

    def close(self) -> None:
        self._offloaded = []

    def _offload_weights(self, models: Iterable[Network]) -> None:
        tensors = [tensor for model in models for tensor in model.weights.tensors]
        # Emptying the storages leaves every tensor and view that the model holds in place.
        for storage in device_storages(tensors):
            if storage.nbytes():
                host = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
                storage.resize_(0)
                self._offloaded.append((storage, host))
        torch.cuda.empty_cache()

    def _restore_weights(self) -> None:
        try:
            for storage, host in self._offloaded:
                storage.resize_(host.nbytes())
        except torch.OutOfMemoryError:
            for storage, _ in self._offloaded:
                storage.resize_(0)
            torch.cuda.empty_cache()
            needed = format_bytes(sum(host.nbytes() for _, host in self._offloaded))
            raise LLMError(
                f"The device has no room for the {needed} of weights, so the engine is still "
                "asleep. Free some memory, and call `wake()` again."
            ) from None
        for storage, host in self._offloaded:
            storage.copy_(host)
        self._offloaded = []


def device_storages(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    """The memory that sleep gives back."""
    return [tensor.untyped_storage() for tensor in tensors if tensor.device.type != "cpu"]
