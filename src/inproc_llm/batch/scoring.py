"""`score`, `score_batch` and `embed`: requests that run a prompt and generate no tokens."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..chat.messages import has_images
from ..engine.types import Adapter, EngineRequest, FinishInfo, PromptImage
from ..errors import InvalidRequestError
from ..frontend.runtime import Runtime
from ..inputs import iterate_rows
from ..options import SamplingParams, given_options, resolve_sampling
from ..results import Score
from ..utils import checks
from ..utils.snapshots import is_table
from .outcomes import Outcomes
from .pacing import Work, map_paced

T = TypeVar("T")

_POOLINGS = ("last", "mean")
# One alternative tells whether each token was the likeliest.
_SCORING = SamplingParams(max_tokens=0, prompt_logprobs=1)
_EMBEDDING = SamplingParams(max_tokens=0, hidden_states=(-1,))


class PromptReader:
    """Encodes the prompts of one call that generates nothing, under that call's options."""

    def __init__(self, runtime: Runtime, lora: Any, truncate_prompt_tokens: int | None) -> None:
        runtime.engine.check_open()
        self.runtime, self.adapter = runtime, runtime.resolve_lora(lora)
        given = {"truncate_prompt_tokens": truncate_prompt_tokens}
        checked = resolve_sampling(given_options(given, chat=False), {}, runtime.engine.vocab_size)
        self.kept_tokens = checked.truncate_prompt_tokens

    def ids(self, prompt: Any, **options: Any) -> list[int]:
        if has_images(prompt) or has_images([prompt]):
            raise InvalidRequestError(
                "`score` and `embed` take text or token ids, and so no images. To score answers "
                "about an image, call `chat` with one_of and logprobs, or with prompt_logprobs."
            )
        sampling = replace(_SCORING, truncate_prompt_tokens=self.kept_tokens)
        ids = self.runtime.chat_processor.encode_text(prompt, options, sampling).token_ids
        self.runtime.engine.check_fits(EngineRequest(ids, _SCORING))
        return ids


class _Scorer:
    """The requests of one call, which share their prefixes even with the prefix cache off."""

    def __init__(self, reader: PromptReader) -> None:
        reader.runtime.check_generates()
        self._runtime, self._adapter = reader.runtime, reader.adapter
        self._private_salt = os.urandom(16)

    def request(self, prompt_ids: list[int], continuation: Any) -> EngineRequest:
        ids = prompt_ids + _continuation_ids(self._runtime, continuation)
        request = EngineRequest(
            ids, _SCORING, inspect_from=len(prompt_ids) - 1, adapter=self._adapter
        )
        self._runtime.engine.check_fits(request)
        return request

    async def run(self, request: EngineRequest) -> Score:
        queue = self._runtime.engine.submit(request, paced=True, private_salt=self._private_salt)
        [output] = await queue.receive()
        assert output.finish_info is not None
        return _score(output.finish_info)


async def score(reader: PromptReader, prompt: Any, continuations: Any) -> list[Score]:
    scorer, given = _Scorer(reader), list(iterate_rows("continuations", continuations))
    request = partial(scorer.request, await asyncio.to_thread(reader.ids, prompt))
    requests = await asyncio.to_thread(encode_each, "continuations", given, request)
    return await map_paced(scorer.run, requests, reader.runtime.pace)


async def score_batch(
    reader: PromptReader, pairs: Any, progress: bool | None, return_exceptions: bool
) -> list[Any]:
    if is_table(pairs):
        raise InvalidRequestError(
            "pairs is a whole table. Give two columns: `zip(table['prompt'], table['answer'])`."
        )
    scorer, given = _Scorer(reader), list(iterate_rows("pairs", pairs))
    runtime, outcomes = reader.runtime, Outcomes(progress, return_exceptions)
    # The choices of one question stand next to each other, and have the same prompt.
    text_ids = lru_cache(maxsize=8)(reader.ids)

    def encode(pair: Any) -> EngineRequest:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise checks.invalid("Each of pairs", "a prompt and its continuation", pair)
        prompt, continuation = pair
        ids = text_ids(prompt) if isinstance(prompt, str) else reader.ids(prompt)
        return scorer.request(ids, continuation)

    async def run(row: int) -> None:
        try:
            result = await scorer.run(await asyncio.to_thread(encode, given[row]))
        except Exception as error:
            if not outcomes.keep_error(row, error):
                raise
        else:
            outcomes.finish(row, result)

    works = (Work(partial(run, outcomes.add_row())) for _ in given)
    return await outcomes.collect(
        works, runtime.pace, len(given), lambda: runtime.engine.stats().prompt_tokens
    )


async def embed(reader: PromptReader, texts: Any, pooling: str, normalize: bool) -> Tensor:
    runtime = reader.runtime
    _check_pooling(pooling, normalize)
    given = [texts] if isinstance(texts, str) else list(iterate_rows("texts", texts))
    encoded = await asyncio.to_thread(encode_each, "texts", given, partial(pooled_ids, reader))
    run = partial(
        embed_ids, runtime, pooling=pooling, normalize=normalize, paced=True, adapter=reader.adapter
    )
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
    adapter: Adapter | None = None,
    images: tuple[PromptImage, ...] = (),
) -> Tensor:
    """The final hidden states of `ids`, pooled into one float32 vector on the CPU."""
    _check_pooling(pooling, normalize)
    checked = checks.token_ids("the text", ids, runtime.engine.vocab_size)
    request = EngineRequest(
        checked,
        _EMBEDDING,
        inspect_from=len(checked) - 1 if pooling == "last" else 0,
        adapter=adapter,
        images=images,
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


def encode_each(name: str, items: list[Any], encode: Callable[[Any], T]) -> list[T]:
    encoded = []
    for place, item in enumerate(items):
        try:
            encoded.append(encode(item))
        except InvalidRequestError as error:
            raise type(error)(f"{name}[{place}]: {error}") from None
    return encoded


def pooled_ids(reader: PromptReader, text: Any) -> list[int]:
    # An embedding model pools at the end token that its tokenizer adds.
    return reader.ids(text, add_special_tokens=isinstance(text, str))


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
