"""Our own decoder, written against `Ops`, for the families that matter most."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..ops import Ops
from ..ops.values import Batch, Heads
from .architecture import Architecture
from .model import CachePart
from .weights import Weights


class Attention:
    def __init__(self, arch: Architecture, ops: Ops, weights: Weights, name: str, window: int):
        self.ops = ops
        size = arch.head_dim
        self.heads = Heads(arch.query_heads, arch.kv_heads, size, size**-0.5, window)
        parts = {
            f"{name}.q_proj": arch.query_heads * size,
            f"{name}.k_proj": arch.kv_heads * size,
            f"{name}.v_proj": arch.kv_heads * size,
        }
        self.qkv = weights.matrix(ops, parts, arch.hidden_size, arch.qkv_bias)
        self.output = weights.matrix(
            ops, {f"{name}.o_proj": arch.hidden_size}, arch.query_heads * size, arch.output_bias
        )
        self.norms = None
        if arch.qk_norm:
            self.norms = (
                weights.norm(ops, f"{name}.q_norm", size, arch.norm_eps),
                weights.norm(ops, f"{name}.k_norm", size, arch.norm_eps),
            )
        self.cache_part = CachePart(ops.page_shape(self.heads), ops.dtype, ops.device)

    def __call__(self, x: Tensor, angles: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        ops = self.ops
        qkv = ops.linear(x, self.qkv)
        queries = ops.rotate_and_cache(qkv, angles, self.norms, self.heads, cache, batch.slots)
        return ops.linear(ops.attention(queries, self.heads, cache, batch), self.output)


class GatedMlp:
    def __init__(self, arch: Architecture, ops: Ops, weights: Weights, name: str):
        self.ops = ops
        parts = {f"{name}.gate_proj": arch.mlp_size, f"{name}.up_proj": arch.mlp_size}
        self.gate_up = weights.matrix(ops, parts, arch.hidden_size, arch.mlp_bias)
        self.down = weights.matrix(
            ops, {f"{name}.down_proj": arch.hidden_size}, arch.mlp_size, arch.mlp_bias
        )

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.ops
        return ops.linear(ops.gated_activation(ops.linear(x, self.gate_up)), self.down)


class Layer:
    def __init__(self, arch: Architecture, ops: Ops, weights: Weights, index: int):
        name, size, eps = f"model.layers.{index}", arch.hidden_size, arch.norm_eps
        self.mixer_norm = weights.norm(ops, f"{name}.input_layernorm", size, eps)
        self.mixer = Attention(arch, ops, weights, f"{name}.self_attn", arch.windows[index])
        self.mlp_norm = weights.norm(ops, f"{name}.post_attention_layernorm", size, eps)
        self.mlp = GatedMlp(arch, ops, weights, f"{name}.mlp")


class Decoder:
    """A `Model` with empty weights, to be filled through `weights.parameters`."""

    recordable = True

    def __init__(self, arch: Architecture, ops: Ops) -> None:
        self.ops = ops
        self.layer_count = len(arch.windows)
        self.hidden_size = arch.hidden_size
        self.vocab_size = arch.vocab_size
        self.weights = weights = Weights()
        self.embedding = weights.matrix(
            ops, {"model.embed_tokens": arch.vocab_size}, arch.hidden_size
        )
        if arch.tied_embeddings:
            self.head = self.embedding
            weights.aliases["lm_head.weight"] = "model.embed_tokens.weight"
        else:
            self.head = weights.matrix(ops, {"lm_head": arch.vocab_size}, arch.hidden_size)
        self.layers = [Layer(arch, ops, weights, index) for index in range(self.layer_count)]
        self.final_norm = weights.norm(ops, "model.norm", arch.hidden_size, arch.norm_eps)
        self.cache_parts: Sequence[CachePart] = [layer.mixer.cache_part for layer in self.layers]
        self.rotary_frequencies = arch.rotary_frequencies.to(ops.device)
        self.rotary_scale = arch.rotary_scale

    def forward(
        self, batch: Batch, cache: Sequence[Tensor], taps: dict[int, Tensor] | None = None
    ) -> Tensor:
        ops = self.ops
        angles = ops.rotary_angles(batch.positions, self.rotary_frequencies, self.rotary_scale)
        x, residual = ops.embed(self.embedding, batch.token_ids), None
        for index, layer in enumerate(self.layers):
            x, residual = ops.add_rms_norm(x, residual, layer.mixer_norm)
            if taps and index in taps:
                taps[index] = residual
            x = layer.mixer(x, angles, cache[index], batch)
            x, residual = ops.add_rms_norm(x, residual, layer.mlp_norm)
            x = layer.mlp(x)
        x, _ = ops.add_rms_norm(x, residual, self.final_norm)
        if taps and self.layer_count in taps:
            taps[self.layer_count] = x
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.head)
