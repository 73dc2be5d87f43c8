"""Checks an untested model: a packed, chunked run must agree with its own eager forward."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...limits import PAGE_SIZE, pages_for
from ...ops.types import ForwardBatch
from ..base import Model

# The number of tokens that each sequence runs in each step. Most tokens follow a chunk boundary or
# another sequence, which exposes state that passes between tokens outside attention. The last
# sequence stands at the end of the context, which exposes a model whose results depend on the
# batch's largest position.
_CHUNKS = ((3, 6, 1, 10), (5, 1, 4, 2), (2, 2, 2, 2))
_PAGES_EACH = pages_for(max(map(sum, _CHUNKS)))
# Each pair is a quantile of the tokens' errors and its tolerance. A token's error is relative to
# the spread of its logits. Rounding to 16 bits sometimes sends a token to another expert, so there
# the worst quarter is left out. Rounding alone gives real models errors of up to 0.11.
_EXACT = (1.0, 0.003)
_ROUNDED = (0.75, 0.25)


@dataclass(frozen=True)
class _Chunk:
    sequence: int
    start: int
    end: int


def compare_with_eager(
    model: Model, eager_logits: Callable[[Tensor, Tensor | None], Tensor], context: int
) -> None:
    """Raises `NotImplementedError` if the two differ by more than rounding."""
    device = model.ops.device
    seq_lens = [sum(chunks) for chunks in _CHUNKS]
    tokens = (torch.arange(1, sum(seq_lens) + 1, device=device) * 7919 % model.vocab_size).split(
        seq_lens
    )
    positions = [torch.arange(length, device=device) for length in seq_lens]
    positions[-1] += context - seq_lens[-1]
    found = _paged_logits(model, tokens, positions)
    # Where it can, the model numbers the positions itself, since a few models do not start at 0.
    given = [*[None] * (len(seq_lens) - 1), positions[-1]]
    expected = torch.cat(list(map(eager_logits, tokens, given))).float()
    # Standard deviations, since a shift of a whole row changes no probability.
    errors = (found - expected).std(dim=1) / expected.std(dim=1).clamp(min=1e-12)
    is_exact = model.ops.dtype == torch.float32 and not model.weights.is_quantized
    share, tolerance = _EXACT if is_exact else _ROUNDED
    if not (error := float(errors.quantile(share))) <= tolerance:
        raise NotImplementedError(
            f"with paged attention its logits differ from its own forward pass by {error:.1%}"
        )


def _paged_logits(model: Model, tokens: Sequence[Tensor], positions: Sequence[Tensor]) -> Tensor:
    cache = [
        torch.zeros(
            1 + len(tokens) * _PAGES_EACH, *spec.shape, dtype=spec.dtype, device=spec.device
        )
        for spec in model.cache_specs
    ]
    logits: list[list[Tensor]] = [[] for _ in tokens]
    for step in range(len(_CHUNKS[0])):
        chunks = [
            _Chunk(sequence, sum(sizes[:step]), sum(sizes[: step + 1]))
            for sequence, sizes in enumerate(_CHUNKS)
        ]
        chunks = chunks[::-1] if step % 2 else chunks
        rows = model.logits(model.forward(_batch(chunks, tokens, positions), cache))
        own_rows = rows.float().split([chunk.end - chunk.start for chunk in chunks])
        for chunk, own in zip(chunks, own_rows, strict=True):
            logits[chunk.sequence].append(own)
    return torch.cat([rows for own in logits for rows in own])


def _batch(
    chunks: list[_Chunk], tokens: Sequence[Tensor], positions: Sequence[Tensor]
) -> ForwardBatch:
    def ints(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=tokens[0].device)

    def rows_of(values: Sequence[Tensor]) -> Tensor:
        return torch.cat([values[c.sequence][c.start : c.end] for c in chunks]).int()

    first_slots = [(1 + c.sequence * _PAGES_EACH) * PAGE_SIZE for c in chunks]
    slot_mapping = [
        first + offset
        for first, c in zip(first_slots, chunks, strict=True)
        for offset in range(c.start, c.end)
    ]
    return ForwardBatch(
        token_ids=rows_of(tokens),
        positions=rows_of(positions),
        slot_mapping=ints(slot_mapping),
        query_start_loc=ints([0, *itertools.accumulate(c.end - c.start for c in chunks)]),
        seq_lens=ints([c.end for c in chunks]),
        state_indices=ints([0] * len(chunks)),
        kv_indptr=ints([c.sequence * _PAGES_EACH for c in chunks]),
        kv_indices=ints(range(1, 1 + len(tokens) * _PAGES_EACH)),
    )
