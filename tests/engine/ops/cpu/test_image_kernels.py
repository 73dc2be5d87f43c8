"""The C kernels that images need, against the reference, on every instruction set at hand."""

import math
from dataclasses import replace

import pytest
import torch

from inproc_llm.engine.ops.cpu import CpuOps
from inproc_llm.engine.ops.cuda.step_trials import random_batch
from inproc_llm.engine.ops.replay import Stage
from inproc_llm.engine.ops.types import AttentionParams
from tests.engine.ops.cache_cases import CPU, rows_ahead
from tests.engine.ops.cpu import test_kernels
from tests.engine.ops.cpu.test_kernels import DTYPES, REFERENCE, ints

isa, ops = test_kernels.isa, test_kernels.ops

LENGTH = 83
RUNS = [range(5), range(7, 50), range(50, 65), range(70, LENGTH)]


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("width", [1, 7, 16, 100, 20_001])
def test_place_rows(ops, width, add):
    (x, vectors), chosen = torch.randn(2, 5, width), ints([0, 1, -3, 0, 256])
    vectors[chosen == 0] = math.nan
    before = x.clone()
    found = ops.place_rows(x, vectors, chosen, add)
    assert found.equal(REFERENCE.place_rows(x, vectors, chosen, add))
    assert found[1].equal(x[1] + vectors[1] if add else vectors[1])
    assert x.equal(before)


@pytest.mark.parametrize("pairs", [1, 11, 64])
def test_rotary_angles_in_three_parts(ops, pairs):
    positions, frequencies = ints([0, 1, 4095, 262_143]), 1e6 ** -torch.linspace(0, 1, pairs)
    offsets = ints([[0, 3, 7], [-1, 0, 2], [-900, -870, -899], [-5000] * 3])
    axes = ints([(n + 1) % 3 for n in range(pairs)])
    found = ops.mrope_cos_sin(positions, offsets, axes, frequencies, 1.3)
    expected = REFERENCE.mrope_cos_sin(positions, offsets, axes, frequencies, 1.3)
    torch.testing.assert_close(found, expected)
    for backend in (ops, REFERENCE):
        unmoved = backend.mrope_cos_sin(positions, offsets * 0, axes, frequencies, 1.3)
        assert unmoved.equal(backend.rope_cos_sin(positions, frequencies, 1.3))


def attend_spans(ops, heads, qkv, spans):
    """Each span is a sequence with the same tokens, which stops where the span does."""
    whole = random_batch([(0, sum(span)) for span in spans], sum(map(sum, spans)), CPU)
    shape = (len(whole.kv_indices) + 1, *ops.page_shape(heads))
    cache = torch.full(shape, math.nan, dtype=ops.dtype)
    ops.rotate_and_cache(qkv[whole.positions], None, None, heads, cache, whole.slot_mapping)
    batch = random_batch(spans, sum(new for _, new in spans), CPU)
    batch = replace(batch, ahead=ints(rows_ahead(batch.positions.tolist(), RUNS)))
    queries = qkv[batch.positions, : heads.query_heads * heads.head_dim]
    return batch.positions, ops.attention(queries, heads, cache, batch)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "heads",
    [
        AttentionParams(15, 5, 64, 0.125),
        AttentionParams(2, 2, 6, 0.4, window=1),
        AttentionParams(14, 1, 20, 0.3, window=21, soft_cap=3.0),
        AttentionParams(2, 1, 48, 0.2, window=32, sinks=torch.tensor([-3.0, 6.0])),
    ],
    ids=lambda heads: f"{heads.query_heads}x{heads.head_dim}",
)
def test_two_way_attention_matches_and_ignores_how_the_step_is_batched(isa, dtype, heads):
    ops = CpuOps(dtype, isa, threads=2)
    qkv = torch.randn(LENGTH, (heads.query_heads + 2 * heads.kv_heads) * heads.head_dim)
    _, whole = attend_spans(ops, heads, qkv, [(0, LENGTH)])
    _, expected = attend_spans(REFERENCE, heads, qkv, [(0, LENGTH)])
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}[dtype]
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)
    # A span may begin inside a run, but not end there.
    spans = [(0, 5), (5, 1), (3, 47), (49, 1), (33, 35), (64, 19), (82, 1), (1, 82)]
    positions, found = attend_spans(ops, heads, qkv, spans)
    assert found.equal(whole[positions])


@pytest.fixture
def step(ops):
    """The arguments of attention for two sequences, with a row of padding."""
    heads, batch = AttentionParams(2, 1, 8, 0.3), random_batch([(0, 3), (14, 4)], 8, CPU)
    return torch.randn(8, 16), heads, torch.randn(4, *ops.page_shape(heads)), batch


def attend(ops, step, ahead):
    return ops.attention(*step[:3], replace(step[3], ahead=ahead))


def test_rows_that_see_nothing_ahead_keep_their_bits(ops, step):
    plain, found = attend(ops, step, None), attend(ops, step, ints([2, 1, 0, 0, 0, 0, 0, 0]))
    assert (found == plain).all(1).tolist() == [False, False, *[True] * 6]


def test_no_row_sees_past_its_sequence(ops, step):
    expected = attend(ops, step, ints([2, 1, 0, 3, 0, 1, 0, 0]))
    assert attend(ops, step, ints([2**31 - 1, 40, 1, 99, 0, 2, 7, 7])).equal(expected)


def test_a_recording_reads_the_images_at_replay(ops, step):
    queries, heads, cache, batch = step
    vectors, out = torch.randn(2, 8, 16)
    chosen, ahead = ints([0] * 8), ints([0] * 8)

    def layer(rows):
        placed = ops.place_rows(queries[:rows], vectors[:rows], chosen[:rows], False)
        return ops.attention(placed, heads, cache, replace(batch, ahead=ahead[:rows]))

    stage, replayer = Stage(lambda rows: ops.copy(out[:rows], layer(rows)), 8), ops.new_replayer()
    replayer.prepare(stage)
    plain = layer(7)
    chosen[4:6], ahead[4] = 1, 1
    replayer.run([(stage, 7)])
    assert out[:7].equal(layer(7))
    assert not out[:7].equal(plain)


def test_bad_shapes_and_indices_raise(ops, step):
    x, one, zeros = torch.ones(1, 2), ints([0]), ints([[0, 0, 0]])
    for call in (
        lambda: ops.mrope_cos_sin(one, zeros, ints([0, 3]), x[0], 1.0),
        lambda: ops.mrope_cos_sin(one, zeros, ints([-1, 0]), x[0], 1.0),
        lambda: attend(ops, step, ints([0, 0, 0, -1, 0, 0, 0, 0])),
    ):
        with pytest.raises(IndexError):
            call()
    for call in (
        lambda: ops.mrope_cos_sin(one, zeros[:, :2], ints([0, 1]), x[0], 1.0),
        lambda: ops.mrope_cos_sin(one, zeros, one, x[0], 1.0),
        lambda: ops.place_rows(x, x.bfloat16(), one, False),
        lambda: ops.place_rows(x, x[:, :1], one, False),
        lambda: ops.place_rows(x, x, one.bool(), False),
        lambda: attend(ops, step, one),
    ):
        with pytest.raises(ValueError, match="contiguous"):
            call()
