"""The C kernels against the reference, on odd shapes and every instruction set at hand."""

import math
import random

import pytest
import torch

from inproc_llm.engine.limits import PAGE_SIZE, pages_for
from inproc_llm.engine.ops.cpu import CpuOps, instruction_sets
from inproc_llm.engine.ops.cuda.step_trials import pack_settings
from inproc_llm.engine.ops.reference.ops import Ops
from inproc_llm.engine.ops.replay import Stage
from inproc_llm.engine.ops.request_table import SampleRow
from inproc_llm.engine.ops.types import (
    AttentionParams,
    ForwardBatch,
    Norm,
)
from tests.engine.ops.step_calls import STEP_CALLS, assert_same_effects, step_trials

REFERENCE = Ops(torch.device("cpu"), torch.float32)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=instruction_sets())
def isa(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(isa):
    return CpuOps(torch.float32, isa)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def filled_matrix(ops, weights, bias=None):
    matrix = ops.new_matrix(*weights.shape, bias is not None)
    cut = len(weights) // 3  # Merged layers are written in parts, which need not end on a panel.
    ops.write_matrix(matrix, cut, weights[cut:])
    if cut:
        ops.write_matrix(matrix, 0, weights[:cut])
    if bias is not None:
        matrix.bias.copy_(bias)
    return matrix


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 17), (64, 32), (275, 131)])
def test_linear_and_embed(isa, dtype, outputs, inputs):
    ops = CpuOps(dtype, isa)
    weights, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
    weights[0, 0] = 3e-6  # Denormal in float16.
    matrix = filled_matrix(ops, weights, bias)
    x = torch.randn(41, inputs).bfloat16().float()
    whole = ops.linear(x, matrix)
    torch.testing.assert_close(whole, x @ weights.float().T + bias, atol=1e-4, rtol=1e-5)
    for rows in [*range(1, 15), 25]:
        assert ops.linear(x[-rows:], matrix).equal(whole[-rows:])
    assert ops.embed(matrix, ints(range(outputs))).equal(weights.float())


def test_the_number_of_threads_changes_no_bit(isa):
    weights, x = torch.randn(300, 200), torch.randn(30, 200)
    teams = [CpuOps(torch.bfloat16, isa, threads) for threads in (1, 2, 5)]
    first, *others = [ops.linear(x, filled_matrix(ops, weights)) for ops in teams]
    assert all(other.equal(first) for other in others)


@pytest.mark.parametrize("width", [1, 7, 16, 100, 20_001])
def test_row_operations(ops, width):
    x, residual = torch.randn(2, 5, width)
    norm = Norm(torch.randn(width), 1e-5, offset=1.0)
    for added in (None, residual):
        expected = REFERENCE.add_rms_norm(x, added, norm)
        torch.testing.assert_close(ops.add_rms_norm(x, added, norm), expected)
    gate_up = torch.randn(5, 2 * width) * torch.tensor([0.01, 1, 10, 100, 1000])[:, None]
    torch.testing.assert_close(ops.silu_and_mul(gate_up), REFERENCE.silu_and_mul(gate_up))
    assert ops.gather_rows(x, ints([4, 0, 4])).equal(x[[4, 0, 4]])


def test_rotary_angles_far_into_the_context(ops):
    arguments = (ints([0, 1, 4095, 262_143]), 1e6 ** -torch.linspace(0, 1, 11), 1.3)
    torch.testing.assert_close(ops.rope_cos_sin(*arguments), REFERENCE.rope_cos_sin(*arguments))


def attend_in_steps(ops, heads, qkvs, step_tokens, seed):
    """Attention for whole sequences, fed in random chunks on shuffled pages that hold NaN."""
    rng = random.Random(seed)
    free = rng.sample(range(1, 40), 39)
    tables = [[free.pop() for _ in range(pages_for(len(qkv)))] for qkv in qkvs]
    cache = torch.full((40, *ops.page_shape(heads)), math.nan, dtype=ops.dtype)
    gains = torch.linspace(0.5, 1.5, heads.head_dim)
    norms = (Norm(gains, 1e-6), Norm(-gains, 1e-6, offset=2.0))
    frequencies = 100 ** -torch.linspace(0, 1, heads.head_dim // 2 - 1)
    done, outputs = [0] * len(qkvs), [[] for _ in qkvs]
    while live := [s for s, qkv in enumerate(qkvs) if done[s] < len(qkv)]:
        spans = {
            s: range(done[s], min(done[s] + rng.randint(*step_tokens), len(qkvs[s]))) for s in live
        }
        rows = [(s, position) for s, span in spans.items() for position in span]
        counts = [len(span) for span in spans.values()]
        batch = ForwardBatch(
            token_ids=ints([0] * len(rows)),
            positions=ints([position for _, position in rows]),
            slot_mapping=ints(
                [tables[s][p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for s, p in rows]
            ),
            query_start_loc=ints([0, *counts, 0]).cumsum(0).int(),
            seq_lens=ints([*(span.stop for span in spans.values()), 0]),
            state_indices=ints([0] * (len(live) + 1)),
            kv_indptr=ints([0, *(len(tables[s]) for s in live)]).cumsum(0).int(),
            kv_indices=ints([page for s in live for page in tables[s]]),
        )
        qkv = torch.stack([qkvs[s][position] for s, position in rows])
        angles = ops.rope_cos_sin(batch.positions, frequencies, 1.0)
        queries = ops.rotate_and_cache(qkv, angles, norms, heads, cache, batch.slot_mapping)
        attended = ops.attention(queries, heads, cache, batch)
        for s, part in zip(live, attended.split(counts), strict=True):
            outputs[s].append(part)
            done[s] += len(part)
    return torch.cat([part for parts in outputs for part in parts])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "heads",
    [
        AttentionParams(15, 5, 64, 0.125),
        AttentionParams(2, 2, 6, 0.4, window=1),
        AttentionParams(14, 1, 20, 0.3, window=21),
        AttentionParams(4, 2, 80, 0.5, soft_cap=3.0),
        AttentionParams(8, 1, 48, 0.2, window=32, sinks=torch.linspace(-3, 6, 8)),
    ],
    ids=lambda heads: f"{heads.query_heads}x{heads.head_dim}",
)
def test_attention_matches_and_ignores_chunks_and_pages(isa, dtype, heads):
    width = (heads.query_heads + 2 * heads.kv_heads) * heads.head_dim
    qkvs = [torch.randn(length, width) for length in (1, 16, 17, 83)]
    ops = CpuOps(dtype, isa)
    whole = attend_in_steps(ops, heads, qkvs, (100, 100), seed=0)
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}[dtype]
    expected = attend_in_steps(REFERENCE, heads, qkvs, (100, 100), seed=0)
    torch.testing.assert_close(whole, expected, atol=tolerance, rtol=0)
    assert attend_in_steps(ops, heads, qkvs, (1, 1), seed=1).equal(whole)
    assert attend_in_steps(ops, heads, qkvs, (1, 23), seed=2).equal(whole)


def settings(rows, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0):
    own = SampleRow(temperature, top_p, min_p, top_k, seed_high=0x9F3B_1234)
    made = (own._replace(seed_low=0x5678_9ABC + row // 2, position=row) for row in range(rows))
    return pack_settings(made, REFERENCE.device)


@pytest.mark.parametrize("width", [1, 5, 275, 4099])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {},
        {"temperature": 1e6, "top_k": 3},
        {"temperature": 0.7, "top_p": 0.8},
        {"top_p": 1e-30},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
        {"min_p": 1.0},
    ],
    ids=str,
)
def test_sampling_draws_the_reference_tokens(ops, width, options):
    logits = torch.randn(64, width) * 3
    logits[::2, 1::3] = -math.inf
    logits[::4] = logits[::4].round()  # Ties.
    rows = settings(64, **options)
    assert ops.sample(logits, rows).tolist() == REFERENCE.sample(logits, rows).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_sampling_flags_rows_with_no_answer(ops, temperature):
    logits = torch.zeros(4, 37)
    logits[0, 36], logits[1], logits[2, 20], logits[3, :36] = (
        math.nan,
        -math.inf,
        math.inf,
        -math.inf,
    )
    for backend in (ops, REFERENCE):
        assert backend.sample(logits, settings(4, temperature)).tolist() == [-1, -1, 20, 36]


@pytest.mark.parametrize("name", STEP_CALLS)
@pytest.mark.parametrize(("width", "max_seqs"), [(9, 3), (275, 7)])
def test_the_operations_around_the_model(ops, name, width, max_seqs):
    for arguments in step_trials(name, width, max_seqs):
        assert_same_effects(getattr(ops, name), getattr(REFERENCE, name), arguments)


def logprobs(ops, logits, tokens, top):
    ids, values = (
        torch.zeros(len(logits), top + 1, dtype=torch.int32),
        torch.zeros(len(logits), top + 1),
    )
    rows = pack_settings([SampleRow(num_logprobs=top)] * len(logits), REFERENCE.device)
    ops.logprobs(logits, ints(tokens), rows, ids, values)
    return ids, values


@pytest.mark.parametrize(("width", "top"), [(1, 1), (275, 0), (275, 275), (151_936, 20)])
def test_logprobs(ops, width, top):
    logits = torch.randn(2, width) * 4
    ids, values = logprobs(ops, logits, [width - 1, 0], top)
    assert ids.equal(logprobs(REFERENCE, logits, [width - 1, 0], top)[0])
    # In float32, torch's own sum over a large vocabulary is too coarse to be the oracle.
    exact = logits.double().log_softmax(-1).gather(1, ids.long())
    torch.testing.assert_close(values, exact.float())


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: Ops.silu_and_mul(REFERENCE, x),
        lambda x: x + 1,
        lambda x: x.mul_(2),
        lambda x: x[ints([0])],
        lambda x: x.sum().item(),
        lambda x: torch.zeros(3),
    ],
)
def test_a_torch_operation_in_a_recording_is_an_error(ops, operation):
    x = torch.ones(4, 8)
    stage = Stage(lambda rows: operation(ops.silu_and_mul(x[:rows])), 4)
    with pytest.raises(RuntimeError, match="while a step was being recorded"):
        ops.new_replayer().run([(stage, 2)])
    assert ops.silu_and_mul(x).shape == (4, 4)


def test_a_recording_replays_any_number_of_rows_without_its_python(ops):
    matrix = filled_matrix(ops, torch.randn(24, 12))
    x, out, runs = torch.zeros(30, 12), torch.zeros(30, 12), []

    def layers(rows):
        runs.append(rows)
        hidden = x[:rows]
        for _ in range(4):
            hidden = ops.silu_and_mul(ops.linear(hidden, matrix))
        ops.copy(out[:rows], hidden)
        return hidden

    stage, replayer = Stage(layers, 30), ops.new_replayer()
    for rows in (1, 30, 13):
        x.normal_(std=0.1)
        replayer.run([(stage, rows)])
        assert out[:rows].clone().equal(layers(rows))
    assert runs == [30, 1, 30, 13]  # One recording, and the three direct calls.


def test_bad_shapes_and_indices_raise_and_harm_nothing(ops):
    matrix, heads = filled_matrix(ops, torch.ones(5, 3)), AttentionParams(1, 1, 4, 1.0)
    cache = torch.zeros(2, *ops.page_shape(heads))
    for x in (torch.ones(2, 4), torch.ones(2, 3).double(), torch.ones(3, 2).T):
        with pytest.raises(ValueError, match="contiguous"):
            ops.linear(x, matrix)
    one = ints([0])
    stray_page = ForwardBatch(one, one, one, ints([0, 1]), ints([1]), one, one, ints([2]))
    too_long = ForwardBatch(one, one, one, ints([0, 1]), ints([17]), one, one, ints([1]))
    for call in (
        lambda: ops.embed(matrix, ints([5])),
        lambda: ops.embed(matrix, ints([-1])),
        lambda: ops.gather_rows(torch.ones(2, 3), ints([2])),
        lambda: ops.rotate_and_cache(torch.ones(1, 12), None, None, heads, cache, ints([32])),
        lambda: ops.attention(torch.ones(1, 4), heads, cache, stray_page),
        lambda: ops.attention(torch.ones(1, 4), heads, cache, too_long),
        lambda: logprobs(ops, torch.ones(1, 3), [3], 0),
        lambda: ops.scatter(ints([1, 0, 0, 0, 0, 1, 7]), ints([[0]])),
        lambda: ops.scatter(ints([2, 0, 0, 0, 0, 0, 7]), ints([[0]])),
        lambda: ops.fill_rows(ints([1, 0, 0, 0, 1, 7]), ints([[0]])),
    ):
        with pytest.raises(IndexError):
            call()
    assert ops.linear(torch.ones(1, 3), matrix).tolist() == [[3.0] * 5]
