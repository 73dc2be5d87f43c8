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


def check_non_causal_attention(ops, heads, dtype=torch.float32, spans=SPANS):
    queries, cache, batch, cached = _filled(ops, heads, dtype, spans)
    *found, padding = ops.attention(queries, heads, cache, batch).split([n for _, n in spans] + [2])
    assert not padding.any()
    starts = batch.query_start_loc.tolist()
    for (past, new), first, keys_and_values, rows in zip(
        spans, starts, cached, found, strict=False
    ):
        own = queries[first : first + new].float().view(new, -1, heads.head_dim).transpose(0, 1)
        keys, values = keys_and_values.float().transpose(0, 1).chunk(2)
        distance = torch.arange(past, past + new)[:, None] - torch.arange(past + new)
        seen = distance.abs() < (heads.window or math.inf)
        expected = torch.nn.functional.scaled_dot_product_attention(
            own, keys, values, seen, scale=heads.scale, enable_gqa=True
        )
        tolerance = 1e-5 if dtype == torch.float32 else 5e-3
        expected = expected.transpose(0, 1).flatten(1)
        torch.testing.assert_close(rows.float(), expected, atol=tolerance, rtol=0)
