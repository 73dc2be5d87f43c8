"""The slots in which devices hold adapters, and the upload that says which rows use which."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate

import torch
from torch import Tensor

from ...errors import LLMError
from ..lora.dora import DoraGains
from ..memory import reserve
from ..models.linear import Linear
from ..ops.host_io import HostIO
from ..ops.types import LORA_ENTRY_WORDS, MAX_LORA_PARTS, LoraSlots
from ..scheduler.output import AdapterRows
from ..types import Adapter, LoraNeeds
from .regions import Regions


class LoraStore:
    """Holds no memory until it is resized for an adapter."""

    def __init__(self, layers: Sequence[Sequence[Linear]], host_io: HostIO, max_rows: int) -> None:
        """`layers` are each device's, from `adaptable_layers`."""
        self._layers, self._host_io, self._max_rows = layers, host_io, max_rows
        self._dora = [DoraGains(own, device) for device, own in enumerate(layers)]
        self._regions: Regions | None = None
        self._needs: list[LoraNeeds] = []
        self._slots: list[LoraSlots] = []
        self._digests: list[str | None] = []  # Of what each slot holds.

    @property
    def num_slots(self) -> int:
        return len(self._digests)

    def holds(self, adapter: Adapter) -> bool:
        """Whether a slot has room for it."""
        pairs = zip(self._needs, adapter.packed, strict=False)
        return bool(self._slots) and all(own | packed.needs == own for own, packed in pairs)

    def allocate(self, adapters: Collection[Adapter], num_slots: int) -> None:
        """Make empty slots with room for any of `adapters`. The old ones must be released."""
        # A training loop gets here at every wake, and `HostIO` keeps each transfer's events.
        if self._regions is None or len(self._regions["starts"]) <= num_slots:
            self._regions = Regions(self._host_io, starts=num_slots + 1, rows=self._max_rows)
        by_device = zip(*(adapter.packed for adapter in adapters), strict=True)
        needs = [reduce(LoraNeeds.__or__, (one.needs for one in own)) for own in by_device]
        step = self._regions["starts"][: num_slots + 1], self._regions["rows"]
        self._slots = [
            _new_slots(layers, own, num_slots, *step)
            for layers, own in zip(self._layers, needs, strict=True)
        ]
        self._needs, self._digests = needs, [None] * num_slots

    def release(self) -> None:
        """No step that reads the slots may be running."""
        self._needs, self._slots, self._digests = [], [], []

    def prepare(self, adapter: Adapter, deadline: float) -> bool:
        """Until the deadline, do what `fill` would have to compute. False if some is left."""
        return all(dora.prepare(adapter, deadline) for dora in self._dora)

    def follow_weights(self) -> None:
        """The base's weights are being replaced, on which DoRA's gains depend."""
        self._digests = [None] * self.num_slots
        for dora in self._dora:
            dora.clear()

    def fill(self, used: Sequence[AdapterRows]) -> bool:
        """Put a step's adapters in their slots, and say whether any was not there yet."""
        missing = [one for one in used if self._digests[one.slot :][:1] != [one.adapter.digest]]
        for slot, adapter, _ in missing:
            if not self.holds(adapter):
                raise LLMError(f"The device has lost the memory for the adapter {adapter.name!r}.")
            self._write(slot, adapter)
        return bool(missing)

    def upload(self, used: Sequence[AdapterRows]) -> None:
        """Tell the device which rows of a step use which slot."""
        counts, rows = [0] * self.num_slots, array("i")
        for slot, _, own_rows in used:
            counts[slot] = len(own_rows)
            rows += own_rows
        regions = self._regions
        assert regions is not None
        words = regions.transfer.begin_upload()
        regions.write(words, "starts", array("i", accumulate(counts, initial=0)))
        regions.transfer.upload(regions.write(words, "rows", rows))

    def with_adapters(self, forward: Callable[..., None]) -> Callable[..., None]:
        """A stage's function as it runs with these slots. It takes the same arguments."""
        devices = [
            (slots, {index * MAX_LORA_PARTS: layers[index] for index in needs.layers})
            for slots, layers, needs in zip(self._slots, self._layers, self._needs, strict=True)
        ]
        return partial(_run_with_adapters, devices, forward)

    def _write(self, slot: int, adapter: Adapter) -> None:
        self._host_io.wait()  # The step in flight may still read the slot.
        self._digests[slot] = None
        for slots, packed, dora in zip(self._slots, adapter.packed, self._dora, strict=True):
            vectors = dora.vectors(adapter)
            slots.weights[slot, : len(packed.weights)].copy_(packed.weights)
            slots.vectors[slot, : len(vectors)].copy_(vectors)
            slots.table[slot].copy_(packed.table)
        self._digests[slot] = adapter.digest


def _new_slots(
    layers: Sequence[Linear], needs: LoraNeeds, count: int, starts: Tensor, rows: Tensor
) -> LoraSlots:
    ops = layers[0].ops

    def empty(length: int, dtype: torch.dtype) -> Tensor:
        if ops.device.type == "cpu":
            return reserve((count, length), dtype)
        return torch.empty(count, length, dtype=dtype, device=ops.device)

    shape = (count, len(layers) * MAX_LORA_PARTS, LORA_ENTRY_WORDS)
    table = torch.zeros(shape, dtype=torch.int32, device=ops.device)
    weights, vectors = empty(needs.weights, ops.dtype), empty(needs.vectors, torch.float32)
    return LoraSlots(weights, vectors, table, needs.rank, starts, rows)


def _run_with_adapters(
    devices: Sequence[tuple[LoraSlots, dict[int, Linear]]],
    forward: Callable[..., None],
    rows: int,
    *arguments: object,
) -> None:
    try:
        for slots, layers in devices:
            # A model that is spread over devices is never recorded.
            if slots.rows.device != (device := slots.table.device):
                slots = replace(slots, starts=slots.starts.to(device), rows=slots.rows.to(device))
            for first_part, linear in layers.items():
                linear.adapters = slots, first_part, rows
        forward(rows, *arguments)
    finally:
        for _, layers in devices:
            for linear in layers.values():
                linear.adapters = None
