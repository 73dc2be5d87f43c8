"""What the scheduler is given for a step, and what it hands over."""

from __future__ import annotations

from array import array
from collections import abc
from dataclasses import dataclass, field
from typing import NamedTuple

from ...options import SamplingParams
from ..types import Adapter
from .images import ImageRows
from .sequence import Sequence


@dataclass
class DraftPlan:
    """The drafts that the next step should check, as far as its budget and the pages allow."""

    drafts: dict[Sequence, list[int]] = field(default_factory=dict)
    on_device: set[Sequence] = field(default_factory=set)
    """Those whose draft the speculator left in the request table. Only its length counts here."""
    num_passes: int = 0
    """How many tokens the speculator should draft at the end of the step, for the step after."""
    block_size: int = 0
    """The rows that each sequence needs for that, if the speculator drafts in one pass."""
    not_speculated: set[Sequence] = field(default_factory=set)
    wait: bool = False
    """Drafting pays more than overlap does, so the step in flight should be finished first."""


class ScheduledSeq(NamedTuple):
    """A sequence's rows in a step. The last `num_logits` of them are sampled."""

    slot: int
    start: int | None
    """The first position of a prompt chunk. The device knows that of a decoding sequence."""
    num_tokens: int
    num_logits: int
    token_ids: abc.Sequence[int]
    """The prompt chunk, or the draft unless the device has it."""
    next_token: int = 0
    """The token after a chunk that samples none. A head pairs it with the chunk's last row."""


class NewSequence(NamedTuple):
    """What the request table needs to know of a sequence that is about to sample."""

    slot: int
    tokens: abc.Sequence[int]
    prompt_length: int
    sampling: SamplingParams
    seed: int
    stop_tokens: frozenset[int]


class NewPages(NamedTuple):
    slot: int
    first_index: int
    pages: array[int]


class AdapterRows(NamedTuple):
    slot: int
    """Among the device's slots for adapters."""
    adapter: Adapter
    rows: array[int]


@dataclass
class SchedulerOutput:
    """A step as plain data, for the runner: its rows, and what has changed since the last step."""

    decode_slots: array[int]
    """Sequences that run one token, of which the device has all there is to know. They go first."""
    others: list[ScheduledSeq]
    num_tokens: int
    num_logits: int
    new_pages: list[NewPages] = field(default_factory=list)
    new_sequences: list[NewSequence] = field(default_factory=list)
    speculated_slots: array[int] = field(default_factory=lambda: array("i"))
    num_passes: int = 0
    speculator_follows: bool = True
    """Whether the speculator has to run all the step's tokens. Its passes cover only its own."""
    new_window_pages: list[NewPages] = field(default_factory=list)
    restores: list[tuple[int, int]] = field(default_factory=list)
    """Each saved state to copy, with the slot that gets it before the forward pass."""
    saves: list[tuple[int, int]] = field(default_factory=list)
    """Each slot to copy after the forward pass, with the entry that gets it."""
    adapters: list[AdapterRows] = field(default_factory=list)
    """The adapters that the step uses, in the order of their slots."""
    images: ImageRows | None = None
    """None if the step would be the same without images."""


@dataclass
class ScheduledStep:
    """A `SchedulerOutput` with the sequences that it stands for, in the same order."""

    output: SchedulerOutput
    decodes: dict[Sequence, int]
    others: dict[Sequence, ScheduledSeq]
    speculated: dict[Sequence, int]
    admitted: list[Sequence]
    discarded: set[Sequence] = field(default_factory=set)
    """Those whose rows went on from tokens that the host has since refused."""

    @property
    def can_shrink(self) -> bool:
        """False for one token, and for an image's rows that must run together and are alone."""
        chunks = ((seq, own.start) for seq, own in self.others.items() if own.start is not None)
        fewest = next((seq.shortest_chunk(start) for seq, start in chunks), 1)
        return self.output.num_tokens > fewest

    def num_pending(self, seq: Sequence) -> int:
        """The most tokens that this step will add to a sequence."""
        if seq in self.decodes:
            return 1
        scheduled = self.others.get(seq)
        return 0 if scheduled is None or seq in self.discarded else scheduled.num_logits

    def host_draft(self, seq: Sequence) -> abc.Sequence[int]:
        """The draft that this step checks for a sequence, unless only the device has it."""
        scheduled = self.others.get(seq)
        return scheduled.token_ids if scheduled and scheduled.start is None else ()

    def rows(self) -> abc.Iterator[tuple[Sequence, ScheduledSeq, int, int]]:
        """Each of `others` that still counts, with its first row of tokens and of logits."""
        row = logits_row = len(self.decodes)
        for seq, scheduled in self.others.items():
            if not seq.ended and seq not in self.discarded:
                yield seq, scheduled, row, logits_row
            row += scheduled.num_tokens
            logits_row += scheduled.num_logits


def length_after(seq: Sequence, in_flight: ScheduledStep | None) -> int:
    """The most tokens that a sequence can have once the step in flight has run."""
    return len(seq.tokens) + (0 if in_flight is None else in_flight.num_pending(seq))
