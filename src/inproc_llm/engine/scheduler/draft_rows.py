"""Fits drafts into a step, and reserves the pages on which a speculator makes the next ones."""

from __future__ import annotations

from ..limits import PAGE_SIZE
from .cache_manager import CacheManager
from .output import DraftPlan, ScheduledSeq, ScheduledStep, length_after
from .sequence import Sequence


def schedule_drafts(
    plan: DraftPlan,
    room: int,
    decodes: dict[Sequence, int],
    in_flight: ScheduledStep | None,
    cache: CacheManager,
) -> dict[Sequence, ScheduledSeq]:
    """Move the sequences that get some of the `room` draft tokens out of `decodes`."""
    drafted = {}
    for seq, draft in plan.drafts.items():
        length = length_after(seq, in_flight)
        # Checking a draft gives one token more, which must fit too.
        count = min(len(draft), room, seq.max_length - length - 1) if seq in decodes else 0
        if count > 0 and not cache.extend(seq, length + count):
            count = len(seq.page_table) * PAGE_SIZE - length
        if count > 0:
            token_ids = () if seq in plan.on_device else draft[:count]
            drafted[seq] = ScheduledSeq(decodes.pop(seq), None, count + 1, count + 1, token_ids)
            room -= count
    return drafted


def reserve_for_speculator(
    plan: DraftPlan,
    decodes: dict[Sequence, int],
    others: dict[Sequence, ScheduledSeq],
    in_flight: ScheduledStep | None,
    cache: CacheManager,
) -> dict[Sequence, int]:
    """The sequences that get pages for the speculator's passes, with their slots."""
    speculated = {}
    for seq in (*decodes, *others) if plan.num_passes else ():
        scheduled = others.get(seq)
        num_logits = 1 if scheduled is None else scheduled.num_logits
        can_use_draft = len(seq.tokens) + 2 < seq.max_length and seq not in plan.not_speculated
        rows = num_logits + (plan.block_size or plan.num_passes)
        if (
            num_logits
            and can_use_draft
            and cache.extend(seq, length_after(seq, in_flight) + rows - 1)
        ):
            speculated[seq] = seq.slot
    return speculated
