"""Folders of random weights in real models' shapes, each with a tokenizer of the real size."""

from __future__ import annotations

import itertools
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from .plan import Checks, Context


def write_all(context: Context) -> Checks:
    for name, sizes in context.scale.models.items():
        config = Qwen3Config(**sizes, tie_word_embeddings=True, max_position_embeddings=40_960)
        yield name, partial(_write, context.folder / name, config, context.scale.device)


def _write(folder: Path, config: Qwen3Config, device: str) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Wide enough that attention picks its keys and that a wrong token is far from the right one.
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=(2 if "embed" in name else 1) * parameter.shape[1] ** -0.5)
        else:
            parameter.data.normal_(mean=1.5 if "q_norm" in name else 1, std=0.1)
    model.save_pretrained(folder)
    new_tokenizer(config.vocab_size - 1).save_pretrained(folder)


def new_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """All bytes, then pairs and triples of ASCII characters, then an end token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = [letter for letter in alphabet if letter.isascii()]
    starts = letters + [first + second for first in letters for second in letters]
    merges = list(itertools.islice(itertools.product(starts, letters), size - len(alphabet)))
    vocab = {token: index for index, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")
