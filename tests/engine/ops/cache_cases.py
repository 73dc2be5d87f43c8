"""What every back end must do with the cache, checked against arithmetic done here."""

import math
from dataclasses import replace

import torch

from inproc_llm.engine.limits import PAGE_SIZE
from inproc_llm.engine.ops.cuda.step_trials import random_batch
from inproc_llm.engine.ops.request_table import LIST_START
from inproc_llm.engine.ops.types import AttentionParams

CPU = torch.device("cpu")
ENTRIES = [
    (torch.float32, (3, 7, 5)),
    (torch.bfloat16, (33,)),
    (torch.int32, (2,)),
    (torch.uint8, (1,)),
    (torch.float32, (70_001,)),
]
SPANS = [(130, 1), (0, 7), (62, 16), (45, 64), (15, 1)]
WINDOWED = [AttentionParams(4, 2, 16, 0.4, window) for window in (1, 19, 35)]
NON_CAUSAL = [
    AttentionParams(2, 2, 16, 0.4, causal=False),
    AttentionParams(3, 1, 24, 0.4, window=5, causal=False),
    AttentionParams(2, 1, 16, 0.4, window=40, causal=False),
]
TWO_WAY = [
    AttentionParams(2, 2, 16, 0.4),
    AttentionParams(3, 1, 24, 0.4, window=5),
    AttentionParams(2, 1, 16, 0.4, window=40),
]
# The two-way runs of each span. Some began before the step, are longer than a window, or touch.
RUNS = {
    (130, 1): [range(3, 60)],
    (0, 7): [range(7)],
    (62, 16): [range(50, 65), range(66, 67), range(70, 78)],
    (45, 90): [range(47, 52), range(52, 131)],
    (15, 3): [],
}


def listed(*moves):
    """With a move after the list's end, which must not be made."""
    words = [len(moves), *[0] * (LIST_START - 1), *(n for move in moves for n in move), 0, 0]
    return torch.tensor(words, dtype=torch.int32)


def check_copy_entries(ops, dtype, shape):
    def noise(entries):
        size = (entries, *shape[:-1], shape[-1] * dtype.itemsize)
        return torch.randint(256, size, dtype=torch.uint8)

    source, target = noise(3), noise(6)
    expected = target.clone()
    ops.copy_entries(listed(), source.view(dtype), target.view(dtype))
    assert target.equal(expected)
    ops.copy_entries(listed((2, 5), (1, 1), (2, 3)), source.view(dtype), target.view(dtype))
    expected[[5, 1, 3]] = source[[2, 1, 2]]
    assert target.equal(expected)
    ops.copy_entries(listed((5, 2), (1, 4)), target.view(dtype), target.view(dtype))
    expected[[2, 4]] = expected[[5, 1]]
    assert target.equal(expected)


def check_map_slots(ops):
    batch = random_batch([(31, 2), (0, 300), (16, 1)], 700, CPU)
    pages = batch.kv_indices
    batch = replace(batch, kv_indices=torch.cat([pages, pages.new_zeros(3), pages + 100]))
    assert ops.map_slots(batch, 0).equal(batch.slot_mapping)
    expected = batch.slot_mapping.clone()
    expected[:303] += 100 * PAGE_SIZE
    assert ops.map_slots(batch, len(pages) + 3).equal(expected)


def _filled(ops, heads, dtype, spans):
    """A step of `spans` with its queries and cache, and each sequence's keys and values."""
    tokens = sum(map(sum, spans))
    whole = random_batch([(0, sum(span)) for span in spans], tokens, CPU)
    cache = torch.full((len(whole.kv_indices) + 1, *ops.page_shape(heads)), math.nan, dtype=dtype)
    qkv = torch.randn(tokens, heads.query_heads + 2 * heads.kv_heads, heads.head_dim).to(dtype)
    ops.rotate_and_cache(qkv.flatten(1), None, None, heads, cache, whole.slot_mapping)
    rows = sum(new for _, new in spans) + 2
    queries = torch.randn(rows, heads.query_heads * heads.head_dim).to(dtype)
    own = qkv[:, heads.query_heads :].split([*map(sum, spans)])
    return queries, cache, random_batch(spans, rows, CPU), own


def check_pages_before_the_window_are_not_read(ops, heads, dtype=torch.float32, spans=SPANS):
    queries, cache, batch, _ = _filled(ops, heads, dtype, spans)
    expected = ops.attention(queries, heads, cache, batch)
    assert expected.isfinite().all()
    for stale in (0, 2**30):  # A page of NaN, and one that has no memory.
        for (past, _), first in zip(spans, batch.kv_indptr.tolist(), strict=False):
            unseen = max(past + 1 - heads.window, 0) // PAGE_SIZE
            batch.kv_indices[first : first + unseen] = stale
        assert (batch.kv_indices == stale).any()
        assert ops.attention(queries, heads, cache, batch).equal(expected)


def _check_against_sdpa(ops, heads, dtype, spans, mask_of, ahead=None):
    """`mask_of` takes a sequence's number, a column of positions and a row of keys."""
    queries, cache, batch, cached = _filled(ops, heads, dtype, spans)
    out = ops.attention(queries, heads, cache, replace(batch, ahead=ahead))
    *found, padding = out.split([n for _, n in spans] + [2])
    assert not padding.any()
    starts = batch.query_start_loc.tolist()
    for sequence, (past, new) in enumerate(spans):
        own = queries[starts[sequence] :][:new].float().view(new, -1, heads.head_dim)
        keys, values = cached[sequence].float().transpose(0, 1).chunk(2)
        seen = mask_of(sequence, torch.arange(past, past + new)[:, None], torch.arange(past + new))
        expected = torch.nn.functional.scaled_dot_product_attention(
            own.transpose(0, 1), keys, values, seen, scale=heads.scale, enable_gqa=True
        )
        tolerance = 1e-5 if dtype == torch.float32 else 5e-3
        expected = expected.transpose(0, 1).flatten(1)
        torch.testing.assert_close(found[sequence].float(), expected, atol=tolerance, rtol=0)


def check_non_causal_attention(ops, heads, dtype=torch.float32, spans=SPANS):
    def mask_of(_, position, key):
        return (position - key).abs() < (heads.window or math.inf)

    _check_against_sdpa(ops, heads, dtype, spans, mask_of)


def rows_ahead(positions, runs):
    return [next((run[-1] - at for run in runs if at in run), 0) for at in positions]


def check_two_way_attention(ops, heads, dtype=torch.float32, runs=RUNS):
    """The mask is Gemma's: within the window, and either not later or of the same run."""

    def mask_of(sequence, position, key):
        seen = key <= position
        for run in list(runs.values())[sequence]:
            members = torch.tensor(run)
            seen |= torch.isin(position, members) & torch.isin(key, members)
        return seen & (position - key < (heads.window or math.inf))

    counts = [rows_ahead(range(past, past + new), own) for (past, new), own in runs.items()]
    ahead = torch.tensor([n for own in counts for n in own] + [0, 0], dtype=torch.int32)
    _check_against_sdpa(ops, heads, dtype, list(runs), mask_of, ahead)
