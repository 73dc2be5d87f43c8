"""A pytest plugin that makes the CPU behave as a card does, as far as a test can tell.

Steps overlap, rounding depends on the batch, and touching the cache's unmapped part is a crash.
"""

import ctypes
import mmap

import pytest
import torch

from inproc_llm.engine.loader import load
from inproc_llm.engine.ops import Ops
from inproc_llm.engine.ops.host_io import AsyncHostIO
from inproc_llm.engine.runner import kv_cache, mapped_cache, model_runner

_NO_ACCESS = 0


class HostAddresses:
    """A `VirtualMemory` over pages of the host, which hold NaN when they are mapped."""

    granularity = mmap.PAGESIZE

    def __init__(self, device):
        self._reserved = {}

    def free_bytes(self):
        return 2**40

    def reserve(self, size):
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        address = ctypes.addressof(ctypes.c_char.from_buffer(region))
        self._reserved[address] = region
        self.unmap(address, size)
        return address

    def unreserve(self, address, size):
        del self._reserved[address]

    def map(self, address, size):
        _protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.memset(address, 255, size)

    def unmap(self, address, size):
        _protect(address, size, _NO_ACCESS)

    def wait(self):
        pass

    def as_tensor(self, address, size, owner):
        view = (ctypes.c_char * size).from_address(address)
        view.owner = owner
        return torch.frombuffer(view, dtype=torch.uint8)


def _protect(address, size, access):
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access)


class PromptStream:
    """A `DeviceStream` that does its work at once. It is its own event too."""

    def attach(self):
        pass

    set = wait = attach

    def pinned(self, words):
        return torch.zeros(words, dtype=torch.int32)

    def copy(self, target, source, words):
        target[:words].copy_(source[:words])

    def new_event(self):
        return self


@pytest.fixture(scope="session", autouse=True)
def like_a_card():
    def select_ops(device, dtype, backend):
        ops = Ops(device, dtype)
        ops.name = device.type if backend == "auto" else backend
        return ops

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load, "select_ops", select_ops)
        patch.setattr(model_runner, "select_host_io", lambda own: AsyncHostIO(own, PromptStream()))
        patch.setattr(kv_cache, "is_accelerator", lambda device: True)
        patch.setattr(mapped_cache, "VirtualMemory", HostAddresses)
        patch.setattr(mapped_cache, "_STEP_BYTES", 0)
        yield
