"""A stand-in for the CUDA driver's virtual memory, with the driver's rules.

Unmapped bytes read as NaN, so a step that reads them gives wrong tokens. A write to them is noticed
by `check`, and when they are next mapped.
"""

import ctypes

import torch

_POISON = b"\xff"


class PretendMemory:
    """A `VirtualMemory` for a card with `capacity` bytes free."""

    granularity = 512

    def __init__(self, wait=lambda: None, capacity=2**40):
        self.wait, self.capacity = wait, capacity
        self.hidden = 0
        """Bytes that are reported as free, and yet cannot be mapped."""
        self.reservations, self.mappings = {}, {}
        self.attempts = 0

    @property
    def mapped(self):
        return sum(self.mappings.values())

    def free_bytes(self):
        return self.capacity - self.mapped

    def reserve(self, size):
        assert size % self.granularity == 0
        block = ctypes.create_string_buffer(_POISON * size, size)
        self.reservations[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def unreserve(self, address, size):
        assert not any(address <= start < address + size for start in self.mappings)
        assert len(self.reservations.pop(address)) == size

    def map(self, address, size):
        self.attempts += 1
        [start] = [at for at, block in self.reservations.items() if 0 <= address - at < len(block)]
        assert address + size <= start + len(self.reservations[start])
        assert (address - start) % self.granularity == size % self.granularity == 0
        assert address not in self.mappings
        assert ctypes.string_at(address, size) == _POISON * size
        if size > self.free_bytes() - self.hidden:
            raise MemoryError("cuMemCreate failed with CUDA error 2")
        self.mappings[address] = size

    def unmap(self, address, size):
        assert self.mappings.pop(address) == size
        ctypes.memset(address, _POISON[0], size)

    def as_tensor(self, address, size, owner):
        assert address in self.mappings
        view = (ctypes.c_char * size).from_buffer(self.reservations[address])
        view.owner = owner
        return torch.frombuffer(view, dtype=torch.uint8)

    def check(self):
        for start, block in self.reservations.items():
            end = start
            while end in self.mappings and end < start + len(block):
                end += self.mappings[end]
            assert not block.raw[end - start :].strip(_POISON), "A write to unmapped memory."
