"""`score` and `embed`: requests that run a prompt and generate no tokens."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..engine.types import EngineRequest, FinishInfo
from ..errors import InvalidRequestError
from ..frontend.runtime import Runtime
from ..inputs import iterate_rows
from ..options import SamplingParams
from ..results import Score
from ..utils import checks
from .pacing import map_paced

T = TypeVar("T")

_POOLINGS = ("last", "mean")
# One alternative tells whether each token was the likeliest.
_SCORING = SamplingParams(max_tokens=0, prompt_logprobs=1)
_EMBEDDING = SamplingParams(max_tokens=0, hidden_states=(-1,))


async def score(runtime: Runtime, prompt: Any, continuations: Any) -> list[Score]:
    engine = runtime.engine
    engine.check_open()
    given = list(iterate_rows("continuations", continuations))
    prompt_ids = await asyncio.to_thread(_prompt_ids, runtime, prompt)
    # With the prefix cache off, a private cache salt still lets continuations share the prompt.
    private_salt = os.urandom(16)

    def request(ids: list[int]) -> EngineRequest:
        return EngineRequest(prompt_ids + ids, _SCORING, inspect_from=len(prompt_ids) - 1)

    def encode(continuation: Any) -> list[int]:
        ids = _continuation_ids(runtime, continuation)
        engine.check_fits(request(ids))
        return ids

    async def run(ids: list[int]) -> Score:
        [output] = await engine.submit(
            request(ids), paced=True, private_salt=private_salt
        ).receive()
        assert output.finish_info is not None
        return _score(output.finish_info)

    encoded = await asyncio.to_thread(_each, "continuations", given, encode)
    return await map_paced(run, encoded, runtime.pace)


async def embed(runtime: Runtime, texts: Any, pooling: str, normalize: bool) -> Tensor:
    runtime.engine.check_open()
    _check_pooling(pooling, normalize)
    given = [texts] if isinstance(texts, str) else list(iterate_rows("texts", texts))
    encoded = await asyncio.to_thread(_each, "texts", given, partial(_embedded_ids, runtime))
    run = partial(embed_ids, runtime, pooling=pooling, normalize=normalize, paced=True)
    if not encoded:
        return torch.empty(0, runtime.engine.hidden_size, dtype=torch.float32, device="cpu")
    return await asyncio.to_thread(torch.stack, await map_paced(run, encoded, runtime.pace))


async def embed_ids(
    runtime: Runtime,
    ids: Iterable[int],
    pooling: str = "last",
    normalize: bool = True,
    *,
    paced: bool = False,
) -> Tensor:
    """The final hidden states of `ids`, pooled into one float32 vector on the CPU."""
    _check_pooling(pooling, normalize)
    checked = checks.token_ids("the text", ids, runtime.engine.vocab_size)
    request = EngineRequest(
        checked, _EMBEDDING, inspect_from=len(checked) - 1 if pooling == "last" else 0
    )
    [output] = await runtime.engine.submit(request, paced=paced).receive()
    assert output.finish_info is not None and output.finish_info.hidden_states is not None
    states = output.finish_info.hidden_states[-1]
    # Large operations use torch's threads, for which a forked child's first thread waits for ever.
    vector = states[0] if len(states) == 1 else await asyncio.to_thread(lambda: states.mean(0))
    return torch.nn.functional.normalize(vector, dim=0) if normalize else vector


def _check_pooling(pooling: Any, normalize: Any) -> None:
    if pooling not in _POOLINGS:
        raise checks.invalid("pooling", " or ".join(map(repr, _POOLINGS)), pooling)
    checks.flag("normalize", normalize)


def _each(name: str, items: list[Any], encode: Callable[[Any], T]) -> list[T]:
    encoded = []
    for place, item in enumerate(items):
        try:
            encoded.append(encode(item))
        except InvalidRequestError as error:
            raise type(error)(f"{name}[{place}]: {error}") from None
    return encoded


def _embedded_ids(runtime: Runtime, text: Any) -> list[int]:
    # An embedding model pools at the end token that its tokenizer adds.
    return _prompt_ids(runtime, text, add_special_tokens=isinstance(text, str))


def _prompt_ids(runtime: Runtime, prompt: Any, **options: Any) -> list[int]:
    ids = runtime.chat_processor.encode_text(prompt, options, _SCORING).token_ids
    runtime.engine.check_fits(EngineRequest(ids, _SCORING))
    return ids


def _continuation_ids(runtime: Runtime, continuation: Any) -> list[int]:
    if isinstance(continuation, str):
        # Some tokenizers put a space before a text, so it is encoded after a line break.
        encode = runtime.chat_processor.encode_plain
        before, joined = encode("\n"), encode("\n" + continuation)
        apart = joined[: len(before)] == before
        ids = joined[len(before) :] if apart else encode(continuation)
    elif hasattr(continuation, "__len__"):
        ids = checks.token_ids("the continuation", continuation, runtime.engine.vocab_size)
    else:
        raise checks.invalid("A continuation", "text or a list of token ids", continuation)
    if not ids:
        raise InvalidRequestError("The continuation is empty, so there is nothing to score.")
    return ids


def _score(finish_info: FinishInfo) -> Score:
    entries = list(finish_info.prompt_logprobs or ())
    logprobs = [entry.logprobs[0] for entry in entries]
    return Score(
        logprob=math.fsum(logprobs),
        token_logprobs=logprobs,
        is_greedy=all(entry.logprobs[0] >= entry.logprobs[1] for entry in entries),
        token_ids=[entry.token_ids[0] for entry in entries],
    )
