"""What a step that drafts and checks costs beside a plain one, for one request at a real shape.

A random head's drafts are rejected, which for attention takes as long as accepting them. Recurrent
layers replay what was accepted, so there the drafts are the plain reply's own tokens.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

from inproc_llm import LLM, DraftModel, Reply
from inproc_llm.spec.ngram import NgramProposer

from ..inputs import random_request
from ..report import Figures
from .head_checkpoints import write_dflash, write_eagle3
from .large_models import load_drawn
from .plan import Checks, Context
from .rows import DFLASH, EAGLE3, draft_cost_row

_HEADS = {EAGLE3: (write_eagle3, 3), DFLASH: (write_dflash, 15)}
_GIVEN_DRAFT = 7
# In bf16 a step's rounding depends on its rows, and moves a logprob by about 0.04. A token that
# was accepted by mistake would be several units below the best.
_NEAR_TIE = 0.5


class _Known:
    def __init__(self, reply: Reply) -> None:
        self._text = reply.prompt_token_ids + reply.token_ids

    def propose(self, requests: Sequence[Any]) -> list[list[int]]:
        return [self._text[len(request.tokens) :] for request in requests]


def _time_steps(llm: LLM, shrink: int) -> tuple[float, Reply]:
    """The seconds of a decoding step in the best of three runs, and the reply."""
    prompt = random_request(random.Random(0), 512 // shrink, 0).prompt
    options = {"max_tokens": max(128 // shrink, 8), "temperature": 0, "ignore_eos": True}
    seconds = []
    # A random model repeats itself, and lookup would then spare the head its work.
    with mock.patch.object(NgramProposer, "propose", lambda _, seqs, budget: [None] * len(seqs)):
        for _ in range(3):
            reply = llm.sync.generate(prompt, **options)
            steps = len(reply.token_ids) - reply.usage.accepted_tokens - 1
            seconds.append((reply.timing.total - reply.timing.first_token) / steps)
    return min(seconds), reply


def _largest_gap(plain: LLM, reply: Reply) -> float:
    """The most by which a token's logprob is below the best, when the reply is read as a prompt."""
    text, count = reply.prompt_token_ids + reply.token_ids, len(reply.token_ids)
    entries = plain.sync.generate(text, max_tokens=0, prompt_logprobs=1).prompt_logprobs[-count:]
    return float(max(entry.top[0].logprob - entry.logprob for entry in entries))


def measure(context: Context) -> Checks:
    scale, load = context.scale, partial(context.load, context.model_folder)
    drafters: dict[str, Callable[[], dict[str, Any]]]
    if context.model in scale.large_models:
        load = partial(load_drawn, context)
        given = {"draft_tokens": _GIVEN_DRAFT}
        drafters = {
            f"{_GIVEN_DRAFT} given drafts": lambda: given | {"speculate": _Known(plain_reply)}
        }
    else:
        drafters = {name: partial(_head_settings, context, name) for name in _HEADS}
    # Two engines share the card, and one request needs few graphs.
    load = partial(load, max_running=4, max_batch_tokens=1024, kv_cache_tokens=4096)
    plain = load(speculate=None)
    plain_seconds, plain_reply = _time_steps(plain, scale.shrink)

    def check(name: str) -> Figures:
        settings = drafters[name]()
        with load(**settings) as llm:
            seconds, reply = _time_steps(llm, scale.shrink)
        # Only the last steps of a reply may check less than a whole draft.
        steps, length = (
            len(reply.token_ids) - reply.usage.accepted_tokens - 1,
            settings["draft_tokens"],
        )
        least = 0.8 * length * steps if scale.on_card else len(reply.token_ids) // 2
        assert reply.usage.drafted_tokens >= least, reply.usage
        gap, allowed = _largest_gap(plain, reply), 2 * _largest_gap(plain, plain_reply)
        assert gap <= max(allowed, _NEAR_TIE), f"A token's logprob is {gap:.2f} below the best."
        pairs = zip(reply.token_ids, plain_reply.token_ids, strict=True)
        equal = next((n for n, (a, b) in enumerate(pairs) if a != b), len(reply.token_ids))
        return {
            draft_cost_row(name): 100 * seconds / plain_seconds,
            f"{name}: tokens equal to the plain reply's, before any near tie": equal,
        }

    yield "plain", lambda: {"a step without drafts, after 512 tokens (ms)": 1000 * plain_seconds}
    for name in drafters:
        yield name, partial(check, name)
    plain.close()


def _head_settings(context: Context, name: str) -> dict[str, Any]:
    write, draft_tokens = _HEADS[name]
    folder = write(context.folder / name, context.scale.models[context.model])
    return {"speculate": DraftModel(folder), "draft_tokens": draft_tokens}
