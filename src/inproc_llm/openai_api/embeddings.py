"""`/v1/embeddings`."""

from __future__ import annotations

import asyncio
import base64
from functools import partial
from typing import TYPE_CHECKING

from ..batch.scoring import PromptReader, encode_each, pooled_ids
from ..utils import checks
from .backend import Backend
from .fields import Json, one_or_many, take_required, to_options

if TYPE_CHECKING:
    from torch import Tensor

_OPTIONS = ("pooling", "normalize", "truncate_prompt_tokens", "lora")


async def create_embeddings(backend: Backend, fields: Json) -> Json:
    inputs = one_or_many("input", take_required(fields, "input"))
    model, encoding = fields.pop("model", None), fields.pop("encoding_format", "float")
    if encoding not in ("float", "base64"):
        raise checks.invalid("encoding_format", "'float' or 'base64'", encoding)
    options = to_options(fields, _OPTIONS)
    model = backend.select(model, options)
    # `embed` reports no usage, so it is given the ids, which can be counted.
    reader = PromptReader(backend.runtime, False, options.pop("truncate_prompt_tokens", None))
    encoded = await asyncio.to_thread(encode_each, "input", inputs, partial(pooled_ids, reader))
    vectors = await backend.llm.embed(encoded, **options)
    tokens = sum(map(len, encoded))
    return {
        "object": "list",
        "model": model,
        "data": [
            {"object": "embedding", "index": index, "embedding": _encoded(vector, encoding)}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _encoded(vector: Tensor, encoding: str) -> str | list[float]:
    if encoding == "float":
        return vector.tolist()
    return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
