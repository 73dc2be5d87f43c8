"""This engine's speed at the shapes of larger models, with experts, MXFP4 or recurrent layers.

Their files would take 90 GB, so the weights are drawn on the device, in place.
"""

from __future__ import annotations

import random
from functools import partial
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from inproc_llm import LLM
from inproc_llm.engine.models.weights import Weights

from ..report import Figures
from .checkpoints import new_tokenizer
from .plan import Checks, Context
from .rates import PeakMemory, decode_rate, prefill_rate
from .rows import decode_row, prefill_row

_MXFP4_SCALE = 127 - 8  # 2**-8, which gives weights of about the size that the others have.


def _draw(weights: Weights, *_: Any) -> None:
    """Biases are zero and norms one, so that tokens spread evenly over the experts."""
    packed = [tensor for tensor in weights.tensors if tensor.dtype == torch.uint8]
    for codes, scales in zip(packed[::2], packed[1::2], strict=True):
        codes.random_()
        scales.fill_(_MXFP4_SCALE)
    for tensor in weights.tensors:
        if tensor.is_floating_point():
            tensor.normal_(std=tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 0)
    for name, parameter in weights.parameters.items():
        if name.endswith("norm.weight"):
            parameter.write(torch.ones(parameter.shape))


def load_drawn(context: Context, **settings: Any) -> LLM:
    """Every call draws the same weights."""
    folder = context.model_folder
    config = AutoConfig.for_model(**context.scale.large_models[context.model], dtype="bfloat16")
    config.save_pretrained(folder)
    new_tokenizer(min(config.vocab_size, 151_936) - 1).save_pretrained(folder)
    # By these names, the loader knows that a checkpoint's MXFP4 is packed, and that it has a head.
    names = ("unused_blocks", "lm_head.weight")
    save_file({name: torch.zeros(1) for name in names}, folder / "model.safetensors")
    torch.manual_seed(0)
    with mock.patch.object(Weights, "fill", _draw):
        llm: LLM = context.load(folder, **settings)
    return llm


def measure(context: Context) -> Checks:
    rng, shrink, peak = random.Random(0), context.scale.shrink, PeakMemory()
    llm = load_drawn(context, speculate=None)

    def decode(count: int, prompt_tokens: int) -> Figures:
        sizes = (max(count // shrink, 1), max(prompt_tokens // shrink, 1), max(128 // shrink, 4))
        best = max(decode_rate(llm, rng, *sizes) for _ in range(2))
        return {decode_row(count, prompt_tokens): best}

    for count, prompt_tokens in ((1, 32), (64, 512), (256, 128)):
        yield f"{count} at once", partial(decode, count, prompt_tokens)
    yield "prefill", lambda: {prefill_row(4096): prefill_rate(llm, rng, 4096 // shrink)}
    yield "memory", peak.stop
    llm.close()
