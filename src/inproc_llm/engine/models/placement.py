"""Which devices a model lies on, and in which dtype."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import InvalidRequestError, unknown_name
from ...settings import Settings
from ...utils import checks
from ..memory import available_bytes

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_WEIGHTS_SHARE = 0.85
"""The share of a device's free memory that weights may fill. The rest is for the KV cache."""
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
}


@dataclass(frozen=True)
class Placement:
    """The device of each of a model's modules."""

    devices: Mapping[str, torch.device]
    """By module name. The longest name that matches wins, and "" matches everything."""

    def covers(self, name: str) -> bool:
        return self._longest_match(name) is not None

    def device_of(self, name: str) -> torch.device:
        path = self._longest_match(name)
        # A tensor outside every placed module, such as a decoder's constant, uses the first device.
        return next(iter(self.devices.values())) if path is None else self.devices[path]

    def totals(self, sizes: Mapping[str, int]) -> Counter[torch.device]:
        """The bytes on each device, from those of each parameter."""
        totals: Counter[torch.device] = Counter()
        for name, size in sizes.items():
            totals[self.device_of(name)] += size
        return totals

    @property
    def only_device(self) -> torch.device | None:
        first, *others = set(self.devices.values())
        return None if others else first

    def _longest_match(self, name: str) -> str | None:
        while name not in self.devices:
            if not name:
                return None
            name = name.rpartition(".")[0]
        return name


def single_device(settings: Settings) -> torch.device | None:
    """The one device that the settings ask for, or None if a `device_map` has to be worked out."""
    device_map = settings.device_map
    if device_map is None:
        return resolve_device(settings.device, "device")
    if settings.device != "auto":
        raise InvalidRequestError("Give device or device_map, not both.")
    if isinstance(device_map, Mapping):
        if not device_map or not all(isinstance(name, str) for name in device_map):
            raise checks.invalid("device_map", "a dict of module names to devices", device_map)
        devices = {name: resolve_device(each, "device_map") for name, each in device_map.items()}
        return Placement(devices).only_device
    if device_map in STRATEGIES:
        return None if torch.cuda.is_available() else torch.device("cpu")
    return resolve_device(device_map, "device_map")


def room_for_weights() -> dict[int | str, int]:
    """The bytes that a strategy may use on each GPU and on the host, as accelerate takes them."""
    names: list[int | str] = [*range(torch.cuda.device_count()), "cpu"]
    rooms = (available_bytes(resolve_device(name, "device_map")) for name in names)
    return {name: int(room * _WEIGHTS_SHARE) for name, room in zip(names, rooms, strict=True)}


def resolve_device(name: Any, setting: str) -> torch.device:
    if name == "disk":
        raise InvalidRequestError(
            f"{setting} offloads to 'disk', which is not supported. Use 'cpu', or "
            "quantize='int8' or 'int4'."
        )
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        # Making a tensor proves the device usable, and fills in its index.
        device = torch.empty(0, device=torch.device(name)).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InvalidRequestError(f"{setting}={name!r} cannot be used: {reason}") from error
    if device.type == "meta":
        raise InvalidRequestError(f"{setting}='meta' holds no data, so it cannot run a model.")
    return device


def resolve_dtype(wanted: Any) -> torch.dtype | None:
    """The dtype that the setting names, or None for "auto", which means the checkpoint's."""
    if wanted == "auto":
        return None
    name = str(wanted).removeprefix("torch.")
    if name in ("int8", "int4"):
        raise InvalidRequestError(
            f"dtype cannot be {name}. Pass quantize={name!r} for {name} weights."
        )
    if name not in _DTYPES:
        raise unknown_name("dtype", name, _DTYPES)
    return _DTYPES[name]


def runnable_dtype(stated: Any) -> torch.dtype | None:
    """The checkpoint's dtype if the engine runs it, else float32. None if it states none."""
    return stated if stated is None or stated in _DTYPES.values() else torch.float32


def dtype_of_matrices(tensors: Mapping[str, torch.Tensor]) -> torch.dtype:
    """The dtype of the weight matrices. Vectors are ignored, since some are kept in float32."""
    dtypes = (tensor.dtype for tensor in tensors.values() if tensor.ndim == 2)
    return next((dtype for dtype in dtypes if dtype in _DTYPES.values()), torch.float32)


def using(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` current, since kernels that torch does not launch run on the current GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def without_callers_modes() -> Iterator[None]:
    """Suspend the caller's inference mode, gradients, autocast and default device.

    The engine's thread has none of these modes, and will write to the tensors that are made here.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield
