"""DoRA, which gives each output's weights a trained norm, as a gain on plain LoRA's outputs."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..models.linear import Linear, Product
from ..models.placement import using
from ..ops.quantization import block_outputs
from ..ops.types import MAX_LORA_PARTS, LoraEntry
from ..types import Adapter, PackedLora


class DoraGains:
    """Turns magnitudes into gains, which depend on the base's weights. It runs the device's ops."""

    def __init__(self, layers: Sequence[Linear], device: int) -> None:
        """`device` is the index of these layers' share of an adapter."""
        self._layers, self._device = layers, device
        self._squared_norms: dict[int, Tensor] = {}
        # Each adapter's vectors, and the entries of them that still hold magnitudes.
        self._known: WeakKeyDictionary[Adapter, tuple[Tensor, list[int]]] = WeakKeyDictionary()

    def prepare(self, adapter: Adapter, deadline: float = math.inf) -> bool:
        """Go on with an adapter's gains until the deadline, and say whether they are done."""
        if not (packed := adapter.packed[self._device]).dora:
            return True
        if adapter not in self._known:
            self._known[adapter] = packed.vectors.clone(), list(packed.dora)
        vectors, pending = self._known[adapter]
        with using(self._layers[0].ops.device):
            while pending:
                self._fill(vectors, packed, pending[-1])
                pending.pop()
                if time.monotonic() >= deadline:
                    break
        return not pending

    def vectors(self, adapter: Adapter) -> Tensor:
        """The adapter's vectors, as a slot takes them."""
        self.prepare(adapter)
        packed = adapter.packed[self._device]
        return self._known[adapter][0] if packed.dora else packed.vectors

    def clear(self) -> None:
        """The base's weights have changed."""
        self._squared_norms.clear()
        self._known.clear()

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
        bias = torch.cat([_bias(product) for product in linear.products])[own]
        gains, shifts = vectors[entry.vectors :][: 2 * width].view(2, -1)
        gains /= (self._squared_norms[layer][own] + added).sqrt()
        # The layer's outputs have its bias in them already, which the gain must not scale.
        shifts += (1 - gains) * bias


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
