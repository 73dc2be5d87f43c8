"""Every operation in plain torch, on any device. The other back ends override and match these."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...limits import PAGE_SIZE, pages_for
from .. import quantization
from ..formats import QuantFormat, Scales
from ..replay import Eager, Replayer
from ..types import (
    AttentionParams,
    DeltaParams,
    Experts,
    ForwardBatch,
    LinearWeight,
    Norm,
)
from . import cache as cache_entries
from . import delta, draft_log, moe, sampling, step
from .heads import HeadOps
from .lora import LoraOps


class Ops(HeadOps, LoraOps):
    """The operations, for weights of one dtype on one device."""

    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype

    def new_replayer(self) -> Replayer:
        return Eager()

    # Storage

    def new_matrix(self, outputs: int, inputs: int, bias: bool) -> LinearWeight:
        data = torch.empty(outputs, inputs, dtype=self.dtype, device=self.device)
        return LinearWeight(data, self.new_vector(outputs) if bias else None, outputs, inputs)

    def new_quantized_matrix(
        self, outputs: int, inputs: int, bias: bool, format: QuantFormat
    ) -> LinearWeight:
        """Here, codes and scales have a row for each output, as `quantization` describes."""
        rows = quantization.QuantizedRows.empty(format, outputs, inputs, self.device)
        vector = self.new_vector(outputs) if bias else None
        return LinearWeight(rows.codes, vector, outputs, inputs, format, rows.scales)

    def write_matrix(self, matrix: LinearWeight, first_output: int, values: Tensor) -> None:
        """Set some outputs' weights, or packed codes, in place, so that recordings stay valid."""
        matrix.data[first_output : first_output + len(values)].copy_(values)

    def write_scales(self, matrix: LinearWeight, first_output: int, scales: Scales) -> None:
        assert matrix.scales is not None
        for own, given in zip(matrix.scales, scales, strict=True):
            if own is not None and given is not None:
                own[first_output : first_output + len(given)].copy_(given)

    def new_vector(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=self.activation_dtype, device=self.device)

    def page_shape(self, heads: AttentionParams) -> tuple[int, ...]:
        """The shape of one page of a layer's cache, which holds its keys and its values."""
        return (2, heads.kv_heads, PAGE_SIZE, heads.head_dim)

    # The model

    def embed(self, table: LinearWeight, token_ids: Tensor) -> Tensor:
        return quantization.read(table, token_ids, self.dtype)

    def place_rows(self, x: Tensor, vectors: Tensor, chosen: Tensor, add: bool) -> Tensor:
        """A copy of `x` in which each row with a non-zero `chosen` is that of `vectors`.

        With `add`, it is the sum of the two. The other rows of `vectors` are not read.
        """
        return torch.where(chosen[:, None] != 0, x + vectors if add else vectors, x)

    def linear(self, x: Tensor, matrix: LinearWeight) -> Tensor:
        """From `[num_tokens, in_features]` to `[num_tokens, out_features]`."""
        if matrix.format is None:
            return F.linear(x, matrix.data, matrix.bias)
        return quantization.linear(x, matrix, 0, matrix.out_features)

    def gated_linear(self, x: Tensor, matrix: LinearWeight) -> Tensor:
        """The first half of a gated MLP, which a back end may fuse."""
        return self.silu_and_mul(self.linear(x, matrix))

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        total = x if residual is None else x + residual
        return _rms_norm(total, norm).to(x.dtype), total

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        """SiLU of each row's first half, times its second half."""
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def sigmoid_gate(self, x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
        """`x * sigmoid(gate) + addend`. `gate` has the shape of `x`, or one column."""
        gated = x.float() * gate.float().sigmoid()
        return (gated if addend is None else gated + addend).to(x.dtype)

    def gated_rms_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        """The norm of each head of a row, times SiLU of `gate`. A head is as wide as the weight."""
        normed = _rms_norm(x.unflatten(1, (-1, len(norm.weight))), norm).flatten(1)
        return (normed * F.silu(gate.float())).to(x.dtype)

    def fused_moe(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        """Each row through the experts with its largest logits, weighted by their softmax.

        Of equal logits, the lower expert wins. Any logits, even NaN, choose experts that exist.
        """
        return moe.mix(x, router_logits, experts)

    def causal_conv(
        self,
        x: Tensor,
        weight: Tensor,
        state: Tensor,
        batch: ForwardBatch,
        log: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        """A depthwise causal convolution of `[num_tokens, channels]` along each sequence, and SiLU.

        `weight` is `[taps, channels]`, and its last tap is the token's own. `state` is
        `[num_slots, taps - 1, channels]`: each sequence's latest inputs, oldest first, which are
        read as zero at position 0. Padding rows come out zero.

        With a `log` and the `counts` of `count_drafts`, the state first takes in the log's accepted
        rows, and is left as it was before this step's draft rows.
        """
        return delta.causal_conv(x, weight, state, batch, log, counts)

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        heads: DeltaParams,
        state: Tensor,
        batch: ForwardBatch,
        log: Tensor | None = None,
        counts: Tensor | None = None,
    ) -> Tensor:
        """The gated delta rule along each sequence, as `[num_tokens, value_heads * value_dim]`.

        A row of `qkv` is the query heads, the key heads and the value heads. A row of `gates` is
        each value head's `beta` and then each one's `dt`, before their activations. `state` is
        `[num_slots, value_heads, key_dim, value_dim]` in float32, and is read as zero at position
        0. Padding rows come out zero. `log` and `counts` are as for `causal_conv`.
        """
        return delta.delta_rule(qkv, gates, heads, state, batch, log, counts)

    def count_drafts(self, spans: Tensor, batch: ForwardBatch) -> Tensor:
        """`[max_num_seqs, 2]`: each sequence's logged rows that were accepted, and its draft rows.

        `spans` is `[num_slots, 2]`: the position of the first row in each slot's logs, and how many
        rows they hold. The rows before the sequence's first position in this step were accepted.
        The span is then set to this step's draft, so this is called once in a step.
        """
        return draft_log.count_drafts(spans, batch)

    def log_drafts(
        self,
        x: Tensor,
        qkv: Tensor,
        gates: Tensor,
        log: Tensor,
        batch: ForwardBatch,
        counts: Tensor,
    ) -> None:
        """Keep a layer's draft rows in `log`, which is `[num_slots, longest draft, width]`.

        A logged row is the convolution's input `x`, then `qkv` without its queries, then `gates`.
        """
        draft_log.log_drafts(x, qkv, gates, log, batch, counts)

    def rope_cos_sin(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """`[num_tokens, rotary_dim]` in float32: each position's cosines, and then its sines."""
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def mrope_cos_sin(
        self, positions: Tensor, offsets: Tensor, axes: Tensor, frequencies: Tensor, scale: float
    ) -> Tensor:
        """As `rope_cos_sin`, for positions in three parts: `positions` plus a row of `offsets`.

        `axes` says, in int32, which part each frequency takes. With offsets of zero, the result
        has the same bits as `rope_cos_sin`'s.
        """
        angles = (positions[:, None] + offsets.index_select(1, axes)).float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def rotate_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: tuple[Norm, Norm] | None,
        heads: AttentionParams,
        cache: Tensor,
        slot_mapping: Tensor,
    ) -> Tensor:
        """Norm and rotate queries and keys, cache keys and values, and return the queries.

        A row of `qkv` is the query heads, the key heads and the value heads. The rotation covers
        as many leading dimensions of a head as `angles` has columns.
        """
        counts = [heads.query_heads, heads.kv_heads, heads.kv_heads]
        queries, keys, values = qkv.unflatten(1, (-1, heads.head_dim)).split(counts, dim=1)
        if norms is not None:
            queries, keys = _rms_norm(queries, norms[0]), _rms_norm(keys, norms[1])
        if angles is not None:
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        # An indexed write to a view would, in deterministic mode, copy the whole cache, of which a
        # GPU has mapped only a part.
        slots, entries = slot_mapping.long()[:, None], 2 * heads.kv_heads
        own = slots // PAGE_SIZE * entries + torch.arange(entries, device=slots.device)
        written = torch.cat([keys.to(cache.dtype), values.to(cache.dtype)], dim=1)
        places = (own * PAGE_SIZE + slots % PAGE_SIZE).flatten()
        cache.view(-1, heads.head_dim).index_copy_(0, places, written.flatten(0, 1))
        return torch.flatten(queries.to(qkv.dtype), 1).contiguous()

    def attention(
        self, queries: Tensor, heads: AttentionParams, cache: Tensor, batch: ForwardBatch
    ) -> Tensor:
        """Attention of `[num_tokens, query_heads * head_dim]` over the paged KV cache.

        A page that lies wholly before the window of a sequence's first row is not read, and neither
        is its entry in the page table.
        """
        out = torch.zeros_like(queries)
        starts, kv_indptr = batch.query_start_loc.tolist(), batch.kv_indptr.tolist()
        for sequence, length in enumerate(batch.seq_lens.tolist()):
            rows = slice(starts[sequence], starts[sequence + 1])
            if rows.start == rows.stop:
                break
            past = length - (rows.stop - rows.start)
            skipped = max(past + 1 - heads.window, 0) // PAGE_SIZE if heads.window else 0
            pages = batch.kv_indices[kv_indptr[sequence] :][skipped : pages_for(length)]
            kept = length - skipped * PAGE_SIZE
            keys, values = cache[pages].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :kept]
            ahead = 0 if batch.ahead is None else batch.ahead[rows, None]
            out[rows] = _attend(queries[rows], keys, values, heads, ahead)
        return out

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def gather_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        """Each row with its values in the order of `columns`, which are int32."""
        return x.index_select(1, columns)

    def copy(self, target: Tensor, x: Tensor) -> None:
        target.copy_(x)

    # The cache's entries

    def copy_entries(self, moves: Tensor, source: Tensor, target: Tensor) -> None:
        """Apply a list of `(source entry, target entry)` moves, and touch no other entry.

        An entry is an index of the first dimension. The two tensors have entries of one shape and
        dtype, and may be the same. No entry that a move writes may be named by another move.
        """
        cache_entries.copy_entries(moves, source, target)

    def map_slots(self, batch: ForwardBatch, offset: int) -> Tensor:
        """A `slot_mapping` through the page tables that begin `offset` words after the batch's."""
        return cache_entries.map_slots(batch, offset)

    # The request table. `request_table.py` has the layouts.

    def scatter(self, updates: Tensor, table: Tensor) -> None:
        """Apply a list of `(row, column, value)` entries. No two may name the same cell."""
        rows, columns, values = step.entries(updates, 3).T
        table[rows, columns] = values

    def fill_rows(self, updates: Tensor, table: Tensor) -> None:
        """Apply a list of `(row, value)` entries, each of which sets a whole row."""
        rows, values = step.entries(updates, 2).T
        table[rows] = values[:, None]

    def prepare_inputs(
        self,
        prompt_ids: Tensor,
        schedule: Tensor,
        table: Tensor,
        logits_indices: Tensor,
        settings: Tensor,
        vocab_size: int,
    ) -> tuple[Tensor, ...]:
        """A `ForwardBatch`'s `token_ids`, `positions`, `slot_mapping`, `seq_lens`, `kv_indptr`.

        `prompt_ids` is `[num_tokens]`, and is read only in the rows of prompt chunks. An id past
        `vocab_size` becomes 0. The batch's `kv_indices` is the flattened table. For each row of
        logits this also writes its token's row into `logits_indices`, and its `SampleRow` into
        `settings`; the rest of both becomes padding.
        """
        return step.prepare_inputs(
            prompt_ids, schedule, table, logits_indices, settings, vocab_size
        )

    def verify(
        self,
        sampled: Tensor,
        schedule: Tensor,
        table: Tensor,
        token_state: Tensor | None,
        out: Tensor,
    ) -> None:
        """Accept each sequence's `sampled` tokens, up to the first that differs from its draft.

        They go into `out`, with `REJECTED` in the rows after them, and advance the sequence's
        length, last tokens and counts.
        """
        step.verify(sampled, schedule, table, token_state, out)

    def append_drafts(
        self,
        tokens: Tensor,
        logprobs: Tensor,
        settings: Tensor,
        table: Tensor,
        draft_tokens: Tensor,
        draft_logprobs: Tensor,
        vocab_size: int,
    ) -> None:
        """Put each row's token in its slot's draft, and in row `slot - 1` of `draft_tokens`.

        `logprobs` is `[rows, 1]`. A token that is not below `vocab_size`, or `NO_TOKEN`, becomes 0
        with a logprob of minus infinity.
        """
        step.append_drafts(
            tokens, logprobs, settings, table, draft_tokens, draft_logprobs, vocab_size
        )

    # Sampling. `logits` is `[num_logits, vocab_size]`, and `settings` has a `SampleRow` for each.

    def edit_logits(
        self,
        logits: Tensor,
        settings: Tensor,
        table: Tensor,
        token_state: Tensor | None,
        masks: Tensor,
        mask_rows: Tensor,
    ) -> Tensor:
        """A float32 copy of the logits, with penalties, bias, `min_tokens` and masks applied.

        The draft tokens before a row count as output. A row of `masks` has a bit set for each
        allowed token. `mask_rows` is `[num_logits, 2]`: each row's mask, or -1 for none, and
        whether the row may stop before its `min_length`.
        """
        return sampling.edit_logits(logits, settings, table, token_state, masks, mask_rows)

    def sample(self, logits: Tensor, settings: Tensor, floors: Tensor | None = None) -> Tensor:
        """An int32 token for each row, or `NO_TOKEN` if the row holds NaN or allows no token.

        The noise depends only on the seed, the position and the token, and is the same in every
        back end. `floors` gets the lowest logit that top-k and top-p kept, or minus infinity.
        """
        return sampling.sample(logits, settings, floors)

    def logprobs(
        self,
        logits: Tensor,
        tokens: Tensor,
        settings: Tensor,
        ids: Tensor,
        values: Tensor,
        scores: Tensor | None = None,
        floors: Tensor | None = None,
    ) -> None:
        """Write each row's token, and then its likeliest, into a row of `ids` and of `values`.

        A row that asks for no logprobs, or has no token, is left alone. With `PROCESSED_LOGPROBS`,
        they are of the edited `scores`, after temperature, min-p and the `floors` of `sample`.
        Of equal tokens the lower id is first, and an alternative that is ruled out has id 0.
        """
        sampling.logprobs(logits, tokens, settings, ids, values, scores, floors)


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    inverse_rms = torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    return wide * inverse_rms * (norm.weight.float() + norm.offset)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, heads: AttentionParams, ahead: Tensor | int
) -> Tensor:
    """One sequence's last rows against its `[kv_heads, length, head_dim]` keys and values."""
    count, length = len(queries), keys.shape[1]
    grouped = queries.reshape(count, heads.kv_heads, -1, heads.head_dim).float()
    scores = torch.einsum("qhgd,hkd->hgqk", grouped, keys.float()) * heads.scale
    if heads.soft_cap:
        scores = torch.tanh(scores / heads.soft_cap) * heads.soft_cap
    positions = torch.arange(length, device=queries.device)
    distance = positions[length - count :, None] - positions
    reach = heads.window or length
    most_ahead = ahead if heads.causal else reach - 1
    scores.masked_fill_((distance >= reach) | (-distance > most_ahead), -math.inf)
    if heads.sinks is not None:
        sinks = heads.sinks.float().view(heads.kv_heads, -1, 1, 1).expand(-1, -1, count, 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = scores.softmax(dim=-1)[..., :length]
    return torch.einsum("hgqk,hkd->qhgd", weights, values.float()).flatten(1)
