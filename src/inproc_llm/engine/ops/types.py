"""The arguments that operations share."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..types import TwoWay
from .formats import QuantFormat, Scales

EXPERT_ALIGNMENT = 32
"""Each expert's outputs begin at a multiple of this in the matrix that stacks them."""
LORA_ALIGNMENT = 32
"""Each offset in a `LoraEntry`, and the length of a slot, is a multiple of this."""
MAX_LORA_PARTS = 3


@dataclass(frozen=True)
class ImageBatch:
    """What images add to a step. Rows of text and of padding have zeros in the int32 tensors."""

    vectors: Sequence[Tensor]
    """`[num_tokens, hidden]` for each level. Rows that are no image's may hold NaN."""
    is_image: Tensor
    """`[num_tokens]`"""
    rope_offsets: Tensor
    """`[num_tokens, 3]`: each part of a row's rotary position, less its place in the sequence.

    Text after an image has these too.
    """
    ahead: Tensor
    """`[num_tokens]`: `ForwardBatch.ahead` for the layers with two-way attention."""
    two_way: TwoWay
    """Which layers those are."""


@dataclass(frozen=True)
class ForwardBatch:
    """The layout of a step, in int32 tensors. Sequences lie end to end, with a row for each token.

    Unused sequence entries have no rows. Rows past the last sequence are padding: they have
    position 0 and write to page 0, which no sequence owns.
    """

    token_ids: Tensor
    """`[num_tokens]`"""
    positions: Tensor
    """`[num_tokens]`"""
    slot_mapping: Tensor
    """`[num_tokens]`: where each token's keys and values go: `page * PAGE_SIZE + offset`."""
    query_start_loc: Tensor
    """`[max_num_seqs + 1]`: sequence `s` has the rows from entry `s` to entry `s + 1`."""
    seq_lens: Tensor
    """`[max_num_seqs]`: the tokens in each sequence, this step's included."""
    state_indices: Tensor
    """`[max_num_seqs]`: each sequence's slot in the recurrent states. Slot 0 is for padding."""
    kv_indptr: Tensor
    """`[max_num_seqs]`: where each sequence's page table begins in `kv_indices`."""
    kv_indices: Tensor
    """The page tables of all sequences."""
    schedule: Tensor | None = None
    """Of a step of the target: which sequences decode, as `request_table.py` lays it out."""
    windowed: ForwardBatch | None = field(default=None, kw_only=True)
    """The same step through the page table of the sliding-window layers, if they have their own."""
    images: ImageBatch | None = field(default=None, kw_only=True)
    """Set in a step to which images make a difference. Only models read it."""
    ahead: Tensor | None = field(default=None, kw_only=True)
    """`[num_tokens]`: how many later tokens each row also sees in causal attention.

    They are rows of this step, and no row sees further than the one after it does.
    """

    def for_window(self, window: int) -> ForwardBatch:
        """The batch of a layer with this sliding window, which is 0 if it has none."""
        return self.windowed if window and self.windowed is not None else self


@dataclass(frozen=True)
class LinearWeight:
    """The weights of a linear layer. Only the back end that made it knows the layout of `data`."""

    data: Tensor
    bias: Tensor | None
    out_features: int
    in_features: int
    format: QuantFormat | None = None
    """None for plain floating-point weights."""
    scales: Scales | None = None
    """Of a quantised matrix, whose `data` holds the codes."""
    arrivals: Tensor | None = None
    """Zeroed int32 counters with which CUDA kernels split the inputs. Without them none does."""

    @property
    def tensors(self) -> list[Tensor]:
        return [one for one in (self.data, *(self.scales or ()), self.bias) if one is not None]


@dataclass(frozen=True)
class Experts:
    """The gated MLPs of a mixture, stacked along the outputs of two matrices."""

    count: int
    top_k: int
    """How many experts each row goes to."""
    renormalize: bool
    """Whether the router's softmax is over the chosen experts, and not over all."""
    gate_up: LinearWeight
    """Expert `e` has `down.in_features` gate outputs from `e * gate_up_stride`, then as many up."""
    down: LinearWeight
    """Expert `e` has `gate_up.in_features` outputs from `e * down_stride`."""
    limit: float = 0.0
    """0: `silu(gate) * up`. Otherwise gate is capped at it and up clamped to plus or minus it,
    and the activation is `gate * sigmoid(alpha * gate) * (up + 1)`."""
    alpha: float = 1.0

    @property
    def gate_up_stride(self) -> int:
        return self.gate_up.out_features // self.count

    @property
    def down_stride(self) -> int:
        return self.down.out_features // self.count


@dataclass(frozen=True)
class DeltaParams:
    """One Gated DeltaNet layer's shape. Neighbouring value heads share a query and key head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    A_log: Tensor
    """For each value head, in float32, the logarithm of the rate at which its state decays."""
    dt_bias: Tensor
    """For each value head, in float32."""


@dataclass(frozen=True)
class AttentionParams:
    """One attention layer's shape and scoring."""

    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0
    """Each token sees this many tokens, itself included. 0: all."""
    soft_cap: float = 0.0
    sinks: Tensor | None = None
    """A logit for each query head, which joins the softmax and has no value."""
    causal: bool = True
    """If not, a token also sees those after it in its sequence, as far as the window reaches."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm: `x / rms(x) * (weight + offset)`."""

    weight: Tensor
    eps: float
    offset: float = 0.0


class LoraEntry(NamedTuple):
    """What an adapter has for one part of a linear layer. Each field is a 32-bit word."""

    rank: int = 0
    """0: nothing, and the other fields mean nothing."""
    scale: float = 0.0
    a: int = 0
    """Where A begins in the slot's weights. It is `[rank, in_features]`."""
    b: int = 0
    """Where B begins. It is `[rank, the part's outputs]`: the transpose of PEFT's."""
    vectors: int = -1
    """Where the part's gains begin in the slot's vectors, with its shifts right behind, or -1."""

    def pack(self) -> bytes:
        return _LORA_ENTRY.pack(*self)

    @classmethod
    def unpack(cls, words: Sequence[int]) -> LoraEntry:
        return cls(*_LORA_ENTRY.unpack(struct.pack(f"={LORA_ENTRY_WORDS}i", *words)))


_LORA_ENTRY = struct.Struct("=ifiii")
LORA_ENTRY_WORDS = _LORA_ENTRY.size // 4


@dataclass(frozen=True)
class LoraSlots:
    """The adapters that a device holds, one in each slot, and the rows of the step that use them.

    A slot has an adapter's matrices end to end, each at its own rank, so one copy fills it. The
    tensors never move, and a recording suits any mixture. What no entry points to may be NaN.
    """

    weights: Tensor
    """`[num_slots, length]`, in the dtype of the model's weights."""
    vectors: Tensor
    """`[num_slots, length]`, in float32: DoRA's gains, and biases."""
    table: Tensor
    """`[num_slots, num_parts, LORA_ENTRY_WORDS]`, in int32: a `LoraEntry` for each part."""
    max_rank: int
    """No entry's rank is higher."""
    starts: Tensor
    """`[num_slots + 1]`, in int32: slot `s` has the `rows` from entry `s` to entry `s + 1`."""
    rows: Tensor
    """`[max_num_tokens]`, in int32: the step's rows that have an adapter, each once, by slot."""
