"""Random inputs for the operations around the model. It needs no Triton, so tests share it."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...limits import PAGE_SIZE, pages_for
from .. import request_table as rt
from ..request_table import SampleRow
from ..types import ForwardBatch

Trials = Iterator[tuple[Any, ...]]

# Temperature, top_p, min_p and top_k.
_FILTERS = ((0, 1, 0, 0), (1, 1, 0, 0), (0.6, 0.95, 0, 20), (2, 0.5, 0, 0), (3, 1, 0.3, 9000))
# Tokens, rows of logits, slot and start: a decode, one with a draft, two chunks, a drafting pass.
_SEQUENCES = (
    (4, 4, 2, rt.DECODING),
    (1, 1, 1, rt.DECODING),
    (3, 0, 5, 5),
    (5, 1, 4, 0),
    (2, 1, 3, rt.DRAFTING),
)
_NUM_SLOTS = 6


def pack_settings(rows: Iterable[SampleRow], device: torch.device) -> Tensor:
    words = array("i", b"".join(row.pack() for row in rows))
    settings = torch.frombuffer(words, dtype=torch.int32).view(-1, rt.SAMPLE_ROW_WORDS)
    return settings.to(device, copy=True)


def sample_settings(filters: Sequence[Sequence[Any]], device: torch.device) -> Tensor:
    """For rows of (temperature, top_p, min_p, top_k), each with its own seed and position."""
    seeds = (divmod(3**n * 7**22 % 2**64, 2**32) for n in itertools.count())
    rows = (
        SampleRow(*row)._replace(seed_low=low, seed_high=high, position=n)
        for n, (row, (high, low)) in enumerate(zip(filters, seeds, strict=False))
    )
    return pack_settings(rows, device)


def random_batch(spans: Sequence[tuple[int, int]], rows: int, device: torch.device) -> ForwardBatch:
    """Sequences of (earlier tokens, rows), padded to `rows`, on pages from 1 in a mixed order."""
    counts = [pages_for(past + new) for past, new in spans]
    pages = (torch.randperm(sum(counts), generator=torch.Generator(), device="cpu") + 1).tolist()
    kv_indptr = list(itertools.accumulate(counts, initial=0))
    positions, slot_mapping = [], []
    for (past, new), first in zip(spans, kv_indptr, strict=False):
        for at in range(past, past + new):
            positions.append(at)
            slot_mapping.append(pages[first + at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE)
    padding = [0] * (rows - len(positions))
    fields = (
        [0] * rows,
        positions + padding,
        slot_mapping + padding,
        [*itertools.accumulate((new for _, new in spans), initial=0), len(positions)],
        [*map(sum, spans), 0],
        [*range(len(spans), 0, -1), 0],
        kv_indptr,
        pages,
    )
    return ForwardBatch(
        *(torch.tensor(field, dtype=torch.int32, device=device) for field in fields)
    )


class StepTrials:
    """Each method takes the arguments of a real call, and yields small ones of the same widths."""

    def __init__(self) -> None:
        self._generator = torch.Generator()  # It starts from torch's fixed first seed.

    def like(self, x: Any, rows: int) -> Any:
        if not isinstance(x, Tensor):
            return x
        shape = (rows, *x.shape[1:])
        return torch.randn(shape, generator=self._generator, device="cpu").to(x)

    def scatter(self, updates: Tensor, table: Tensor) -> Trials:
        last = table.shape[1] - 1
        entries = [3, 0, 0, 0, 2, last, -7, 0, 0, 8, 1, last // 2, 9, 1, 0, 5]
        yield updates.new_tensor(entries), self._integers(table, 3, 99)

    def fill_rows(self, updates: Tensor, table: Tensor) -> Trials:
        yield updates.new_tensor([2, 0, 0, 0, 2, -7, 0, 8, 1, 9]), self._integers(table, 3, 99)

    def prepare_inputs(
        self, ids: Tensor, schedule: Tensor, table: Tensor, rows: Tensor, settings: Tensor, _: int
    ) -> Trials:
        outputs = self._integers(rows, 9, 99), self._integers(settings, 9, 99)
        yield self._integers(ids, 19, 9), trial_schedule(schedule), self._table(table), *outputs, 7

    def verify(
        self, sampled: Tensor, schedule: Tensor, table: Tensor, token_state: Any, out: Tensor
    ) -> Trials:
        for tokens in ([1, 1, 0, 1, 1, rt.NO_TOKEN, 1, 0], [1, 1, 1, 0, 0, 1, 1, 0]):
            own = self._table(table)
            own[2, rt.DRAFT : rt.DRAFT + 3] = 1
            state = self._token_state(token_state)
            yield sampled.new_tensor(tokens), trial_schedule(schedule), own, state, out.new_zeros(8)

    def append_drafts(
        self,
        tokens: Tensor,
        logprobs: Tensor,
        settings: Tensor,
        table: Tensor,
        drafts: Tensor,
        draft_logprobs: Tensor,
        _: int,
    ) -> Trials:
        last = drafts.shape[1] - 1
        rows = [SampleRow(slot=slot, draft_index=slot % 2 * last) for slot in (3, 1, 2, 0)]
        rows.append(SampleRow(slot=3 if last else 5))
        inputs = tokens.new_tensor([4, rt.NO_TOKEN, 7, 5, 6]), self.like(logprobs, 5)
        slots = _NUM_SLOTS - 1
        outputs = self._integers(drafts, slots, 99), self.like(draft_logprobs, slots)
        yield *inputs, pack_settings(rows, table.device), self._table(table), *outputs, 7

    def edit_logits(
        self, logits: Tensor, _: Tensor, table: Tensor, token_state: Any, masks: Tensor, rows: Any
    ) -> Trials:
        plain = SampleRow(position=4, slot=1, repetition_penalty=1.5, presence_penalty=2)
        penalised = plain._replace(frequency_penalty=-1, flags=rt.HAS_COUNTS)
        settings = [
            plain,
            penalised._replace(slot=2, draft_index=3, min_length=4),
            penalised._replace(min_length=5, flags=rt.HAS_COUNTS | rt.HAS_BIAS),
            penalised._replace(min_length=5, slot=3),
        ]
        own = self._table(table)
        own[:, rt.DRAFT : rt.PAGE_TABLE] %= 2
        yield (
            *(self.like(logits, 4), pack_settings(settings, table.device)),
            *(own, self._token_state(token_state)),
            self._integers(masks, 2, 2**31) ^ self._integers(masks, 2, 2**31) << 1,
            rows.new_tensor([[1, 0], [-1, 0], [-1, 0], [0, 1]]),
        )

    def sample(self, logits: Tensor, settings: Tensor, floors: Tensor | None = None) -> Trials:
        rows = len(_FILTERS)
        settings = sample_settings(_FILTERS, logits.device)
        yield 3 * self.like(logits, rows), settings, self.like(floors, rows)

    def logprobs(
        self,
        logits: Tensor,
        tokens: Tensor,
        settings: Tensor,
        ids: Tensor,
        values: Tensor,
        scores: Tensor | None = None,
        floors: Tensor | None = None,
    ) -> Trials:
        top = min(3, logits.shape[1])
        processed = SampleRow(0.5, num_logprobs=top, flags=rt.PROCESSED_LOGPROBS)
        rows = [SampleRow(0.5, num_logprobs=count) for count in (-1, 0, top, top)]
        rows += [processed, processed._replace(temperature=0), processed._replace(min_p=1)]
        tokens = tokens.new_tensor([0, logits.shape[1] - 1, 0, rt.NO_TOKEN, 0, 0, 0])
        logits, scores = self.like(logits, 7), self.like(scores, 7)
        (logits if scores is None else scores)[4:, 0] = 6
        if scores is not None:
            scores[5, 2:] = -math.inf
        outputs = self._integers(ids, 7, 99), self.like(values, 7)
        floors = None if floors is None else floors.new_full((7,), 0.5)
        yield logits, tokens, pack_settings(rows, logits.device), *outputs, scores, floors

    def _integers(self, x: Tensor, rows: int, below: int) -> Tensor:
        shape = (rows, *x.shape[1:])
        return torch.randint(below, shape, generator=self._generator, device="cpu").to(x)

    def _table(self, table: Tensor) -> Tensor:
        own = self._integers(table, _NUM_SLOTS, 9)
        own[:, rt.POSITION], own[:, rt.DRAFT_INDEX] = PAGE_SIZE - 2, 2
        own[4, rt.POSITION], own[:, rt.FLAGS], own[1, rt.FLAGS] = 5, rt.HAS_COUNTS, 0
        return own

    def _token_state(self, token_state: Tensor | None) -> Tensor | None:
        if token_state is None:
            return None
        state = self._integers(token_state, 2 * _NUM_SLOTS, 3 * rt.ONE_COUNT)
        state[1::2] = self.like(state.float(), _NUM_SLOTS).view(torch.int32)
        return state


def trial_schedule(schedule: Tensor) -> Tensor:
    """As many of the trial's sequences as a schedule of this width holds."""
    width = schedule.shape[1]
    sequences = _SEQUENCES[: width - 1]
    tokens, logits, slots, starts = zip(
        *sequences, *[(0,) * 4] * (width - len(sequences)), strict=True
    )
    totals = ([0, *itertools.accumulate(counts[:-1])] for counts in (tokens, logits))
    return schedule.new_tensor([*totals, slots, starts])
