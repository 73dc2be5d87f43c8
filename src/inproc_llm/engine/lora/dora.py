"""DoRA, which gives each output's weights a trained norm, as a gain on plain LoRA's outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..models.linear import Linear, Product
from ..models.placement import using
from ..ops.quantization import block_outputs
from ..ops.types import MAX_LORA_PARTS, LoraEntry
from ..types import PackedLora


class DoraGains:
    """Turns magnitudes into gains, which depend on the base's weights. It runs the device's ops."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self._layers = layers
        self._squared_norms: dict[int, Tensor] = {}
        self._known: dict[str, Tensor] = {}

    def vectors(self, digest: str, packed: PackedLora) -> Tensor:
        """The adapter's vectors, as a slot takes them."""
        if not packed.dora:
            return packed.vectors
        if digest not in self._known:
            vectors = packed.vectors.clone()
            with using(self._layers[0].ops.device):
                for index in packed.dora:
                    self._fill(vectors, packed, index)
            self._known[digest] = vectors
        return self._known[digest]

    def forget(self, digest: str) -> None:
        self._known.pop(digest, None)

    def clear(self) -> None:
        """The base's weights have changed."""
        self._squared_norms, self._known = {}, {}

    def _fill(self, vectors: Tensor, packed: PackedLora, index: int) -> None:
        layer, part = divmod(index, MAX_LORA_PARTS)
        linear, entry = self._layers[layer], LoraEntry.unpack(packed.table[index].tolist())
        first, width = sum(one.outputs for one in linear.parts[:part]), linear.parts[part].outputs
        own = slice(first, first + width)
        a = packed.weights[entry.a :][: entry.rank * linear.in_features].view(entry.rank, -1)
        b = packed.weights[entry.b :][: entry.rank * width].view(entry.rank, -1)
        a, b = a.float(), entry.scale * b.float()
        if layer not in self._squared_norms:
            norms = [_squared_norms(linear, product) for product in linear.products]
            self._squared_norms[layer] = torch.cat(norms)
        # The squared norm of a row of W + BA, multiplied out, so that BA is never made.
        added = (b * (2 * _product(linear, a)[:, own] + a @ a.T @ b)).sum(0)
        gains, shifts = vectors[entry.vectors :][: 2 * width].view(2, -1)
        gains /= (self._squared_norms[layer][own] + added).sqrt()
        # The layer's outputs have its bias in them already, which the gain must not scale.
        shifts += (1 - gains) * torch.cat([_bias(product) for product in linear.products])[own]


def _product(linear: Linear, x: Tensor) -> Tensor:
    """The layer's outputs without its bias, on the host."""
    ops = linear.ops
    products = [replace(one, matrix=replace(one.matrix, bias=None)) for one in linear.products]
    outputs = Linear(ops, linear.parts, products)(x.to(ops.device, ops.activation_dtype))
    return outputs.to("cpu", torch.float32)


def _squared_norms(linear: Linear, product: Product) -> Tensor:
    ops, matrix = linear.ops, product.matrix
    outputs = torch.arange(matrix.out_features, dtype=torch.int32, device=ops.device)
    blocks = outputs.split(block_outputs(matrix.in_features))
    return torch.cat([ops.embed(matrix, some).float().square().sum(1) for some in blocks]).cpu()


def _bias(product: Product) -> Tensor:
    outputs, bias = product.matrix.out_features, product.matrix.bias
    if bias is None:
        return torch.zeros(outputs, dtype=torch.float32)
    return bias[:outputs].to("cpu", torch.float32)
