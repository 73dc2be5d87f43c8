"""The CUDA driver's calls that reserve device addresses, and map memory behind them."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_PINNED = 1  # CU_MEM_ALLOCATION_TYPE_PINNED
_ON_DEVICE = 1  # CU_MEM_LOCATION_TYPE_DEVICE
_READ_WRITE = 3  # CU_MEM_ACCESS_FLAGS_PROT_READWRITE


class _AllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("device", c_int),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _AccessDesc(ctypes.Structure):
    _fields_ = (("location_type", c_int), ("device", c_int), ("flags", c_int))


@dataclass
class _Array:
    """torch holds this object for as long as a tensor uses the addresses."""

    __cuda_array_interface__: dict[str, Any]
    owner: object


class VirtualMemory:
    """One GPU's addresses and memory, apart from torch's allocator.

    A call that fails changes nothing, and raises `MemoryError` or `RuntimeError`.
    """

    def __init__(self, device: torch.device, library: str = "libcuda.so.1") -> None:
        if device.type != "cuda" or torch.version.hip:
            raise RuntimeError(f"{device} is not an NVIDIA GPU")
        # One growth is over a hundred calls. Beside a busy thread, each that gave up the GIL would
        # wait 5 ms to get it back.
        self._library = ctypes.PyDLL(library)
        # Unmapping may wait for the card, and the user's code should go on meanwhile.
        self._library.cuMemUnmap = ctypes.CDLL(library).cuMemUnmap  # type: ignore[attr-defined]
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._properties = _AllocationProp(_PINNED, 0, _ON_DEVICE, index)
        self._access = _AccessDesc(_ON_DEVICE, index, _READ_WRITE)
        granularity = c_size_t()
        self._call("cuMemGetAllocationGranularity", byref(granularity), byref(self._properties), 0)
        self.granularity = granularity.value
        """Every address and size is a multiple of this."""

    def free_bytes(self) -> int:
        """What can be mapped. The blocks that torch has cached are not part of it."""
        return int(torch.cuda.mem_get_info(self._device)[0])

    def reserve(self, size: int) -> int:
        address, anywhere = c_uint64(), (c_size_t(0), c_uint64(0), c_uint64(0))
        self._call("cuMemAddressReserve", byref(address), c_size_t(size), *anywhere)
        return address.value

    def unreserve(self, address: int, size: int) -> None:
        self._call("cuMemAddressFree", c_uint64(address), c_size_t(size))

    def map(self, address: int, size: int) -> None:
        handle, span, no_flags = c_uint64(), (c_uint64(address), c_size_t(size)), c_uint64(0)
        self._call("cuMemCreate", byref(handle), c_size_t(size), byref(self._properties), no_flags)
        try:
            self._call("cuMemMap", *span, c_size_t(0), handle, no_flags)
        finally:
            self._call("cuMemRelease", handle)  # The mapping keeps the memory alive.
        try:
            self._call("cuMemSetAccess", *span, byref(self._access), c_size_t(1))
        except (MemoryError, RuntimeError):
            self.unmap(address, size)
            raise

    def unmap(self, address: int, size: int) -> None:
        """Undo one whole call of `map`. It does not wait for kernels that use the memory."""
        self._call("cuMemUnmap", c_uint64(address), c_size_t(size))

    def wait(self) -> None:
        """Return once the calling thread's work on this GPU is done."""
        torch.cuda.current_stream(self._device).synchronize()

    def as_tensor(self, address: int, size: int, owner: object) -> Tensor:
        """Bytes that keep `owner` alive. The first must be mapped: torch asks where it is."""
        layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        with torch.cuda.device(self._device):
            return torch.as_tensor(_Array(layout, owner), device=self._device)

    def _call(self, name: str, *arguments: object) -> None:
        with torch.cuda.device(self._device):
            status = getattr(self._library, name)(*arguments)
        if status:
            kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"{name} failed with CUDA error {status}")
