"""A recurrent layer that is given drafts, against the same layer given only the right tokens."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from inproc_llm.engine.ops.cuda.step_trials import random_batch
from inproc_llm.engine.ops.request_table import DECODING
from inproc_llm.engine.ops.types import DeltaParams

CPU = torch.device("cpu")
LONGEST, TAPS, SLOTS = 15, 4, 5


class Rows(NamedTuple):
    """A sequence's part in a step: right tokens from `start`, and then wrong ones."""

    slot: int
    start: int
    right: int
    wrong: int = 0
    decodes: bool = True


def chunk(slot, start, count):
    return Rows(slot, start, count, decodes=False)


class Restore(NamedTuple):
    source: int
    target: int


STEPS = [
    [chunk(1, 0, 1), chunk(2, 0, 5)],
    [Rows(2, 5, 1, 3), Rows(1, 1, 2, 1)],  # None is accepted; and fewer than the taps.
    [Rows(1, 3, LONGEST + 1), Rows(2, 6, 5, 2)],
    Restore(2, 3),
    Restore(2, 4),
    [Rows(2, 11, 1), chunk(3, 7, 2), chunk(4, 10, 70), Rows(1, 19, 3, 1)],
    [Rows(2, 12, 4, 1), Rows(3, 9, 3), Rows(4, 80, 2)],
    # A new sequence over a stale log, and one of which the host took less than the device.
    [chunk(1, 0, 2), Rows(2, 14, 2), Rows(4, 82, 1)],
    [Rows(1, 2, 1), Rows(3, 12, 1), Rows(2, 16, 1)],
]


class Layer:
    """The operations of a Gated DeltaNet layer, with slots that begin full of garbage."""

    def __init__(self, ops, shape, dtype):
        key_heads, count, key_dim, value_dim = shape
        generator = torch.Generator().manual_seed(0)

        def normal(*size):
            return torch.randn(size, generator=generator)

        self.ops, self.channels = ops, 2 * key_heads * key_dim + count * value_dim
        self.heads = DeltaParams(*shape, normal(count) - 3, normal(count))
        self.weight = normal(TAPS, self.channels).to(dtype)
        self.text = normal(90, self.channels + 2 * count).to(dtype)
        width = 2 * self.channels - key_heads * key_dim + 2 * count
        self.cache = (
            torch.full((SLOTS, TAPS - 1, self.channels), math.nan, dtype=dtype),
            torch.full((SLOTS, count, key_dim, value_dim), math.nan),
            torch.full((SLOTS, LONGEST, width), math.nan, dtype=dtype),
            torch.tensor([[-3, 9]] * SLOTS, dtype=torch.int32),
        )

    def step(self, parts, logs=True):
        """The results of each part's right rows. Wrong rows and padding are NaN."""
        sizes = [part.right + part.wrong for part in parts]
        batch = batch_of(parts)
        rows = self.text.new_full((len(batch.positions), self.text.shape[1]), math.nan)
        for part, own in zip(parts, rows[:-1].split(sizes), strict=True):
            own[: part.right] = self.text[part.start : part.start + part.right]
        x, gates = (half.contiguous() for half in rows.tensor_split([self.channels], dim=1))
        conv_state, state, log, spans = self.cache
        drafts = (log, self.ops.count_drafts(spans, batch)) if logs else ()
        qkv = self.ops.causal_conv(x, self.weight, conv_state, batch, *drafts)
        out = self.ops.delta_rule(qkv, gates, self.heads, state, batch, *drafts)
        if logs:
            self.ops.log_drafts(x, qkv, gates, log, batch, drafts[1])
        assert not out[-1].any()
        return [own[: part.right] for part, own in zip(parts, out[:-1].split(sizes), strict=True)]


def batch_of(parts):
    """With a row of padding, and an unused sequence."""
    spans = [(part.start, part.right + part.wrong) for part in parts]
    batch = random_batch(spans, sum(new for _, new in spans) + 1, CPU)
    totals, slots = batch.query_start_loc.tolist(), [part.slot for part in parts]
    starts = [DECODING if part.decodes else part.start for part in parts]
    schedule = torch.tensor([totals, totals, [*slots, 0, 0], [*starts, 0, 0]], dtype=torch.int32)
    return replace(batch, state_indices=schedule[2, :-1], schedule=schedule)


def assert_drafts_leave_no_trace(ops, oracle, shape, dtype=torch.float32, tolerance=0.0):
    """`oracle` runs the right tokens as one prompt, with no log."""
    [expected] = Layer(oracle, shape, dtype).step([chunk(1, 0, 90)], logs=False)
    allowed, layer = tolerance * float(expected.abs().max()), Layer(ops, shape, dtype)
    for step in STEPS:
        if isinstance(step, Restore):
            for tensor in layer.cache:
                tensor[step.target] = tensor[step.source]
            continue
        for part, found in zip(step, layer.step(step), strict=True):
            own = expected[part.start : part.start + part.right]
            torch.testing.assert_close(found, own, atol=allowed, rtol=0)
