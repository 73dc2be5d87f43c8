"""A full-sized model in bf16 against transformers in float32.

How much rounding to allow is not guessed: transformers' own bf16 run sets the standard.
"""

from __future__ import annotations

import random
import time
from typing import Any

import torch
from torch import Tensor

from inproc_llm import Reply

from ..inputs import random_request
from ..report import Figures
from .plan import Checks, Context
from .rows import COLD_START_ROW

_PROMPT_TOKENS = (32, 70, 300, 1500)


def compare(context: Context) -> Checks:
    rng, shrink = random.Random(0), context.scale.shrink
    prompts = [random_request(rng, length // shrink, 0).prompt for length in _PROMPT_TOKENS]
    options = {"max_tokens": max(64 // shrink, 8), "ignore_eos": True, "progress": False}
    replies: list[Reply] = []

    def generate() -> Figures:
        with context.load(context.model_folder, speculate=None, prefix_cache=False) as llm:
            llm.sync.generate(prompts[0], max_tokens=1)
            seconds = time.time() - context.started
            replies.extend(llm.sync.generate_batch(prompts, logprobs=0, **options))
            replies.extend(llm.sync.generate_batch(prompts, **options))  # These steps overlap.
        return {COLD_START_ROW: seconds}

    yield "generate", generate
    if replies:
        yield "logprobs and tokens", lambda: _judge(context, replies)


def _judge(context: Context, replies: list[Reply]) -> Figures:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(context.model_folder, dtype=torch.bfloat16)
    narrow = _logprobs(model.to(context.scale.device), replies)
    exact = _logprobs(model.float(), replies)
    tokens = torch.tensor([token for reply in replies for token in reply.token_ids])[:, None]
    expected = exact.gather(1, tokens)[:, 0]
    found = torch.tensor([entry.logprob for reply in replies for entry in reply.logprobs or ()])
    ours = (found - expected[: len(found)]).abs()
    theirs = (narrow.gather(1, tokens)[:, 0] - expected).abs()
    shortfall = exact.amax(1) - expected
    figures = {
        "mean logprob error against float32": float(ours.mean()),
        "the same for transformers in bf16": float(theirs.mean()),
        "greedy tokens equal to float32's (%)": 100 * float((shortfall == 0).float().mean()),
    }
    assert ours.mean() <= 2 * theirs.mean(), figures
    # Another token wins only if rounding moved both it and the right one.
    assert shortfall.max() <= 4 * theirs.max(), (shortfall.max(), theirs.max())
    return figures


@torch.no_grad()
def _logprobs(model: Any, replies: list[Reply]) -> Tensor:
    """A row for each output token, of the distribution that it was drawn from."""
    rows = []
    for reply in replies:
        ids = torch.tensor([reply.prompt_token_ids + reply.token_ids[:-1]], device=model.device)
        logits = model(ids, use_cache=False, logits_to_keep=len(reply.token_ids)).logits[0]
        rows.append(logits.float().log_softmax(-1).cpu())
    return torch.cat(rows)
