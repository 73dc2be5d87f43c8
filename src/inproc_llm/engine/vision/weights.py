"""A tower's weights: left where they are stored until the first image, and then in its modules."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from ...errors import EngineClosedError, InvalidRequestError, ModelLoadError
from ..lora.tower import TowerEdits
from ..memory import available_bytes, format_bytes, is_out_of_memory
from ..models.parameters import Parameter
from .family import Family


class Stored(Protocol):
    """The weights as the model was loaded. Each method raises `ModelLoadError` if they are gone."""

    def read(self, name: str) -> Tensor:
        """A copy on the host, dequantised if need be."""

    def digest(self, name: str) -> bytes: ...


class TowerWeights:
    """Any thread may use it, but nothing may be updated or moved while the modules run."""

    def __init__(
        self,
        name: str,
        family: Family,
        stored: Stored,
        edits: TowerEdits | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._name, self._family, self._edits = name, family, edits
        self._device, self._dtype = device, dtype
        self._lock = threading.RLock()
        self._stored: Stored | None = stored
        """None once the modules have their weights."""
        self._modules: nn.ModuleDict | None = None
        self._shapes: dict[str, Parameter] | None = None
        self._is_on_device = False
        self._updated: dict[str, Tensor] = {}
        """On the host: what updates have changed since the modules last ran."""
        self._digests: dict[str, bytes] = {}
        """Of the weights that are no longer read from `_stored`."""

    def digests(self) -> dict[str, bytes]:
        """Of every weight. It reads those that are not loaded, and keeps none."""
        with self._lock:
            return {name: self._digest(name) for name in sorted(self._parameters)}

    def check_update(self, given: str, name: str, tensor: Tensor) -> None:
        """`given` is the user's name for the weight."""
        if (parameter := self._parameters.get(name)) is None:
            raise InvalidRequestError(f"The model's vision tower has no weight named {given!r}.")
        if problem := parameter.mismatch(given, tensor):
            raise InvalidRequestError(problem)

    def update(self, name: str, tensor: Tensor, digest: bytes) -> bool:
        """Whether the weight has changed. A frozen tower comes with every step, and is not kept."""
        with self._lock:
            with contextlib.suppress(ModelLoadError):  # The update replaces what has been lost.
                if digest == self._digest(name):
                    return False
            self._updated[name] = tensor.detach().to("cpu", copy=True)
            self._digests[name] = digest
            return True

    def on_device(self, check_cancelled: Callable[[], None]) -> nn.ModuleDict:
        """The modules, ready to run."""
        with self._lock:
            modules = self._structure()
            if not self._is_on_device:
                self._check_room()
            try:
                if self._stored is not None:
                    self._load(self._stored, check_cancelled)
                if self._updated:
                    tensors = modules.state_dict()
                    for name, tensor in self._updated.items():
                        tensors[name].copy_(self._edited(name, tensor))
                    self._updated = {}
                if not self._is_on_device:
                    modules.to(self._device)
                    self._is_on_device = True
                return modules
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self.unload()
            raise self._no_room()

    def unload(self) -> None:
        """The weights wait on the host, since their files may change before the next image."""
        with self._lock:
            if self._modules is not None and self._stored is None and self._device.type != "cpu":
                self._modules.to("cpu")
                self._is_on_device = False

    def close(self) -> None:
        """It takes no lock, since in a forked child the lock's holder is gone."""
        self._stored, self._modules, self._edits, self._updated = _Closed(), None, None, {}

    @property
    def _parameters(self) -> dict[str, Parameter]:
        """The shapes. They write nothing, so that they hold no weight."""
        # Before Python 3.12 a `cached_property` has a lock of its own, which would cross with ours.
        with self._lock:
            if self._shapes is None:
                tensors = self._structure().state_dict()
                self._shapes = {name: Parameter(tuple(x.shape), id) for name, x in tensors.items()}
            return self._shapes

    @property
    def _nbytes(self) -> int:
        shapes = (torch.Size(parameter.shape) for parameter in self._parameters.values())
        return sum(shape.numel() for shape in shapes) * self._dtype.itemsize

    def _digest(self, name: str) -> bytes:
        if name in self._digests or self._stored is None:
            return self._digests[name]
        return self._stored.digest(name)

    def _structure(self) -> nn.ModuleDict:
        """The modules. They begin on the meta device, where no random number is drawn."""
        from ..models.transformers_backend.meta_model import compute_buffers

        if self._modules is not None:
            return self._modules
        config = copy.deepcopy(self._family.config)
        config.vision_config.dtype = None  # Or transformers changes torch's default as it builds.
        config.vision_config._attn_implementation = "sdpa"
        config.vision_config.output_attentions = config.vision_config.output_hidden_states = False
        config.vision_config.return_dict = True
        try:
            with torch.device("meta"):
                built = self._family.build(config)
        except Exception as error:  # transformers raises many kinds.
            raise ModelLoadError(
                f"Cannot build the vision tower of {self._name} from its config: {error}"
            ) from error
        modules = nn.ModuleDict(zip(self._family.parts, built, strict=True))  # type: ignore[arg-type]
        compute_buffers(modules, built[0])
        self._modules = modules.eval().requires_grad_(False)
        return modules

    def _load(self, stored: Stored, check_cancelled: Callable[[], None]) -> None:
        """All or nothing, on the host."""
        if self._edits is not None:
            self._edits.check_names(self._parameters)
        tensors, digests = {}, {}
        for name, parameter in self._parameters.items():
            check_cancelled()
            tensor = self._updated[name] if name in self._updated else stored.read(name)
            if problem := parameter.mismatch(name, tensor):
                raise ModelLoadError(
                    f"The weights of {self._name} do not fit its config: {problem}"
                )
            tensors[name] = self._edited(name, tensor).to(self._dtype).contiguous()
            digests[name] = self._digest(name)
        self._structure().load_state_dict(tensors, assign=True)
        self._stored, self._updated, self._digests = None, {}, digests

    def _edited(self, name: str, tensor: Tensor) -> Tensor:
        return tensor if self._edits is None else self._edits.apply(name, tensor)

    def _check_room(self) -> None:
        # Past the host's memory, the system would kill the process and not fail the allocation.
        if self._nbytes > available_bytes(self._device):
            raise self._no_room()

    def _no_room(self) -> ModelLoadError:
        return ModelLoadError(
            f"The vision tower of {self._name} needs {format_bytes(self._nbytes)}, and "
            f"{self._device} has no room for it. Free some memory, or set a lower kv_cache_tokens."
        )


class _Closed:
    def read(self, name: str) -> Tensor:
        raise EngineClosedError("The engine was closed.")

    def digest(self, name: str) -> bytes:
        raise EngineClosedError("The engine was closed.")
