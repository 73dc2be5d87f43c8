"""Reads the router's requests into the engine's terms, and refuses what it cannot honour."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..chat.formats import harmony
from ..chat.prompt import Prompt
from ..engine.types import Adapter, EngineRequest
from ..errors import InvalidRequestError
from ..frontend.runtime import Runtime, make_engine_request
from ..options import given_options, resolve_sampling
from ..utils import checks
from .images import AbsentImage, has_images, read_images
from .protocols import Protocol

_UNSUPPORTED = {
    "input_embeds": "input embeddings",
    "custom_logit_processor": "serialised logit processors",
    "custom_params": "custom parameters",
    "token_ids_logprob": "logprobs of chosen tokens; use top_logprobs_num",
    "data_parallel_rank": "data-parallel ranks other than 0",
    "token_type_ids": "token types",
    "is_cross_encoder": "cross-encoders",
    "texts": "cross-encoders",
}
_SAME_NAME = ("temperature", "min_p", "frequency_penalty", "presence_penalty")
# Zero is no valid value for these, and it is what an unset field reads as.
_ZERO_IS_UNSET = ("top_p", "top_k", "repetition_penalty", "n")
# Up to this many tokens, checking them takes less time than the trip to a thread.
_QUICK_TOKENS = 4096


@dataclass(frozen=True)
class Generation:
    """A checked Generate request."""

    protocol: Protocol
    id: str
    engine_request: EngineRequest
    prompt: Prompt
    logprobs_from: int | None
    """The first position of the prompt that is reported with its logprob."""
    counts_reasoning: bool
    chunk_tokens: int
    """A stream holds a sample's tokens back until there are this many."""
    sent_ends: Mapping[int | str | None, int]
    """For each end token that the router would show as text, the one that it is sent instead."""
    absent_images: tuple[AbsentImage, ...]
    """Those that came without pixels. `engine_request` lacks them, and must not be run as it is."""
    encode_rooms: Sequence[Any]
    """The items of `encode_bootstrap_info`, which say where to fetch those images."""


def is_quick(request: Any) -> bool:
    """Whether `read_generate` is brief enough for the event loop."""
    constrained = request.sampling_params.WhichOneof("constraint") is not None
    is_long = len(request.tokenized.input_ids) > _QUICK_TOKENS
    return not (constrained or is_long or has_images(request))


def read_generate(
    runtime: Runtime,
    protocol: Protocol,
    request: Any,
    reasoning_parser: bool | None,
    adapter: Adapter | None,
) -> Generation:
    params = request.sampling_params
    runtime.check_generates()
    refuse_unsupported(request)
    refuse_unsupported(params)
    token_ids = list(request.tokenized.input_ids)
    logprobs_from = _logprobs_from(request, len(token_ids))
    wants_hidden_states = getattr(request, "return_hidden_states", False)
    if request.top_logprobs_num and not request.return_logprob:
        raise InvalidRequestError("top_logprobs_num goes with return_logprob.")
    options = {
        **_sampling_options(params),
        **_constraint(params),
        "logprobs": request.top_logprobs_num if request.return_logprob else None,
        "prompt_logprobs": None if logprobs_from is None else request.top_logprobs_num,
        "hidden_states": [runtime.engine.layer_count] if wants_hidden_states else None,
    }
    given = given_options(options, chat=False)
    sampling = resolve_sampling(given, runtime.info.sampling_defaults, runtime.engine.vocab_size)
    reasons = getattr(request, "require_reasoning", False)
    prompt = runtime.chat_processor.encode_rendered(
        token_ids,
        given,
        sampling,
        structural_tag=params.structural_tag if params.HasField("structural_tag") else None,
        # A router with no parser would hand the reasoning to its client as the constrained answer.
        # So unless it is known to have one, only the prompt or the request can ask for reasoning.
        reasoning_first=True if reasons else None if reasoning_parser else False,
        separates_reasoning=reasoning_parser is not False,
    )
    inspect_from = 0 if wants_hidden_states else logprobs_from or 0
    engine_request = make_engine_request(
        prompt,
        sampling,
        stream=request.stream,
        inspect_from=inspect_from,
        default_seed=runtime.next_seed(sampling),
        adapter=adapter,
    )
    runtime.engine.check_fits(engine_request)
    images, absent_images = read_images(runtime, request, engine_request.prompt, adapter)
    engine_request = replace(engine_request, images=images)
    encoding = _value(request, "encode_bootstrap_info")
    chunk_tokens = checks.integer("stream_interval", getattr(params, "stream_interval", 0))
    return Generation(
        *(protocol, request.request_id, engine_request, prompt, logprobs_from, reasons),
        *(chunk_tokens, _sent_ends(runtime, set(params.stop_token_ids))),
        *(absent_images, encoding.items if encoding else ()),
    )


def _sent_ends(runtime: Runtime, named: set[int]) -> dict[int | str | None, int]:
    """The router's Harmony parser ends a reply only at the two tokens that the router names.

    It would show <|endoftext|> as text, and with no end token at all it would lose a tool call.
    """
    if runtime.chat_processor.format_name != "harmony":
        return {}
    own = runtime.tokenizer.convert_tokens_to_ids([harmony.RETURN, harmony.CALL])
    others = runtime.chat_processor.end_token_ids - named
    return dict.fromkeys(others, own[0]) if named.issuperset(own) else {}


def refuse_unsupported(message: Any) -> None:
    for field, value in message.ListFields():
        if field.name in _UNSUPPORTED and (value.ByteSize() if field.message_type else value):
            raise InvalidRequestError(
                f"{field.name} is set, but this worker does not support {_UNSUPPORTED[field.name]}."
            )


def _logprobs_from(request: Any, length: int) -> int | None:
    start = _value(request, "logprob_start_len")
    if not request.return_logprob or start is None or start < 0:
        return None
    if request.DESCRIPTOR.fields_by_name["logprob_start_len"].has_presence:
        raise InvalidRequestError(
            "logprob_start_len is set, but the TokenSpeed service has no field for prompt "
            "logprobs. Serve with protocol='sglang'."
        )
    return checks.integer("logprob_start_len", start, 0, length)


def _value(message: Any, name: str) -> Any:
    """A field's value; None if the protocol lacks it, or can tell that it was not set."""
    field = message.DESCRIPTOR.fields_by_name.get(name)
    if field is None or (field.has_presence and not message.HasField(name)):
        return None
    return getattr(message, name)


def _sampling_options(params: Any) -> dict[str, Any]:
    return {
        **{name: _value(params, name) for name in _SAME_NAME},
        **{name: _value(params, name) or None for name in _ZERO_IS_UNSET},
        "max_tokens": _value(params, "max_new_tokens"),
        "min_tokens": params.min_new_tokens,
        "seed": _value(params, "sampling_seed"),
        "logit_bias": dict(params.logit_bias) or None,
        "stop": list(params.stop) or None,
        "stop_token_ids": list(params.stop_token_ids) or None,
        "ignore_eos": params.ignore_eos,
        "skip_special_tokens": params.skip_special_tokens,
        "include_stop": params.no_stop_trim,
    }


def _constraint(params: Any) -> dict[str, Any]:
    kind = params.WhichOneof("constraint")
    if kind == "regex":
        return {"regex": params.regex}
    if kind == "ebnf_grammar":
        return {"grammar": params.ebnf_grammar}
    if kind != "json_schema":
        return {}
    try:
        schema = json.loads(params.json_schema)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"json_schema is not valid JSON: {error}") from None
    named = {"name": "answer", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}
