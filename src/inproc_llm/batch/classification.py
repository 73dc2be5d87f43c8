"""`classify`: a score head on each input's last hidden state, for reward models and rerankers."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..chat.prompt import PlacedImage
from ..engine.types import PromptImage
from ..errors import InvalidRequestError
from ..inputs import Rows
from .pacing import map_paced
from .scoring import PromptReader, embed_ids, encode_each, pooled_ids


async def classify(reader: PromptReader, inputs: Any) -> Tensor:
    runtime = reader.runtime
    head, engine = runtime.info.score_head, runtime.engine
    if head is None:
        raise InvalidRequestError(
            f"{runtime.info.name} has no score head. `classify` needs a checkpoint that was saved "
            "from a ...ForSequenceClassification model. To rank answers with this one, use `score`."
        )
    given = [inputs] if isinstance(inputs, str) else list(Rows.of(inputs).items)
    if _is_conversation(given):
        given = [given]
    encoded = await asyncio.to_thread(encode_each, "inputs", given, partial(_encode, reader))
    embed = partial(embed_ids, runtime, normalize=False, paced=True, adapter=reader.adapter)

    async def run(one: tuple[list[int], tuple[PromptImage, ...]]) -> Tensor:
        ids, images = one
        while True:
            updates_before = engine.num_weight_updates
            # An update writes the head in place, and is counted only when it is done. One that
            # touches this copy is done before the request runs, so the count shows it.
            weight, bias = head.weight.clone(), None if head.bias is None else head.bias.clone()
            state = await embed(ids, images=images)
            if updates_before == engine.num_weight_updates:
                return F.linear(state, weight, bias)

    if not encoded:
        return torch.empty(0, len(head.weight), dtype=torch.float32, device="cpu")
    return await asyncio.to_thread(torch.stack, await map_paced(run, encoded, runtime.pace))


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return "role" in first if isinstance(first, Mapping) else hasattr(first, "role")


def _encode(reader: PromptReader, value: Any) -> tuple[list[int], tuple[PromptImage, ...]]:
    runtime = reader.runtime
    images: tuple[PlacedImage, ...] = ()
    if _is_conversation(value):
        value, images = runtime.chat_processor.encode_finished(value, reader.kept_tokens)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], str):
        raise InvalidRequestError(
            "An input is one text, token ids or messages. Join a query and its document into one "
            "text, in the form that the model was trained on."
        )
    ids = pooled_ids(reader, value)
    # transformers reads the last token that is not padding, and some models pad with an end token.
    padding = getattr(runtime.info.config.get_text_config(), "pad_token_id", None)
    last = max((n for n, token in enumerate(ids) if token != padding), default=0)
    return ids[: last + 1], runtime.engine_images(images)
