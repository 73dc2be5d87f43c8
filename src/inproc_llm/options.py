"""The options of a call: their names and types, and their checked, resolved form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict

from .errors import InvalidRequestError
from .hints import unknown_option
from .utils import checks

if TYPE_CHECKING:
    from torch import Tensor

LogitsProcessor: TypeAlias = "Callable[[Sequence[int], Tensor], Tensor]"

# These bounds are far above real use. They exist so that nonsense is refused quickly.
MAX_SAMPLES = 4096
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_BAD_WORDS = 10_000
MAX_TOP_LOGPROBS = 1024
MAX_LOGITS_PROCESSORS = 64
MAX_ITERATED = 50_000


class GenerateOptions(TypedDict, total=False):
    """Options, where None means unset. Unset sampling options come from the model's defaults.

    max_tokens: Most tokens to generate. Default: until the end token or the context limit.
    max_completion_tokens: Another name for `max_tokens`.
    min_tokens: End tokens and stops have no effect until this many tokens are generated.
    temperature: 0 is greedy.
    top_p: Keep the likeliest tokens that together hold this share of the probability. 0 keeps one.
    top_k: Keep this many tokens. 0 or -1 keeps all.
    min_p: Keep tokens at least this share as likely as the likeliest.
    seed: Makes sampling repeatable.
    n: Number of samples. They share the prompt's computation.
    presence_penalty: Subtracted from the logit of each token already generated.
    frequency_penalty: The same, times its count.
    repetition_penalty: Scales down the logit of each token in the prompt or output.
    logit_bias: Token id to a number added to its logit. `-inf` bans the token.
    allowed_token_ids: Only these tokens may be sampled.
    bad_words: Strings whose tokens never appear, with or without a leading space.
    stop: A string, or several, that end the text.
    stop_token_ids: Tokens that end the reply, besides the model's own.
    ignore_eos: Do not stop at the model's end tokens.
    skip_special_tokens: Leave special tokens out of the text. Default: True.
    include_stop: Keep the matched stop in the text.
    timeout: Seconds until the call is aborted with `TimeoutError`.
    logprobs: Report each token's logprob, and this many alternatives.
    top_logprobs: The number of alternatives, with `logprobs=True`.
    logprobs_mode: "raw" (the default), or "processed": after penalties, temperature and filters.
    prompt_logprobs: As `logprobs`, for the prompt's tokens.
    hidden_states: Layers whose hidden states to return, numbered as in transformers.
    logits_processors: Functions `f(output_ids, logits) -> logits`, applied before sampling.
    response_format: A JSON schema, a Pydantic class, or one of OpenAI's dict forms.
    regex: A regular expression that the answer must match.
    grammar: A GBNF or Lark grammar that the answer must match.
    one_of: Strings, one of which is the answer.
    lora: The name of a loaded adapter; False is the base model. Default: the LLM's own, if any.
    truncate_prompt_tokens: Keep only the prompt's last so many tokens.
    add_special_tokens: For `generate` on text. Default: one start token, and no end token.
    """

    max_tokens: int | None
    max_completion_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    n: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    include_stop: bool | None
    timeout: float | None
    logprobs: int | bool | None
    top_logprobs: int | None
    logprobs_mode: Literal["raw", "processed"] | None
    prompt_logprobs: int | bool | None
    hidden_states: Sequence[int] | None
    logits_processors: Sequence[LogitsProcessor] | None
    response_format: Mapping[str, Any] | type | None
    regex: str | None
    grammar: str | None
    one_of: Sequence[str] | None
    lora: str | Literal[False] | None
    truncate_prompt_tokens: int | None
    add_special_tokens: bool | None


class ChatOptions(GenerateOptions, total=False):
    """Chat options. Stop strings and constraints bind the answer, not the reasoning.

    tools: OpenAI tool dicts, wrapped or bare, or Python functions.
    tool_choice: "auto", "none", "required", or one function: its name, OpenAI's dict, or itself.
    parallel_tool_calls: False allows one call at most.
    thinking: Turn the model's reasoning on or off.
    reasoning_effort: "none", "minimal", or for models with levels "low", "medium" or "high".
    max_thinking_tokens: Close the reasoning after this many tokens.
    documents: Documents for the template, or else for the system message.
    chat_template: Jinja text or a file, for this call.
    chat_template_kwargs: Further variables for the template.
    continue_final_message: Continue the last message instead of starting a new turn.
    """

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | Callable[..., Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    reasoning_effort: str | None
    max_thinking_tokens: int | None
    documents: Sequence[Mapping[str, Any] | str] | None
    chat_template: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None


@dataclass(frozen=True)
class SamplingParams:
    """How to sample one request: checked, and with the model's defaults filled in."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: tuple[int, ...] = ()
    bad_words: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop: bool = False
    timeout: float | None = None
    logprobs: int | None = None
    logprobs_mode: str = "raw"
    prompt_logprobs: int | None = None
    hidden_states: tuple[int, ...] = ()
    logits_processors: tuple[LogitsProcessor, ...] = ()
    truncate_prompt_tokens: int | None = None


def given_options(options: Mapping[str, Any], *, chat: bool) -> dict[str, Any]:
    """The options that are set, after checking every name."""
    known = (ChatOptions if chat else GenerateOptions).__optional_keys__
    for name in options:
        if name in known:
            continue
        if name in ChatOptions.__optional_keys__:
            raise InvalidRequestError(f"{name!r} is an option of chat only: call `chat` instead.")
        raise unknown_option(name, known)
    return {name: _kept(name, value) for name, value in options.items() if value is not None}


def _kept(name: str, value: Any) -> Any:
    """Make a list of an iterator, since options are read once for each batch row."""
    return checks.items(name, value, MAX_ITERATED) if isinstance(value, Iterator) else value


def resolve_sampling(
    given: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int
) -> SamplingParams:
    """Check the sampling options in `given`, and fill in the model's `defaults`."""
    values = {**defaults, **_without_aliases(given)}
    rules = _rules(vocab_size)
    checked = {name: rules[name](name, value) for name, value in values.items() if name in rules}
    if "temperature" not in checked:
        asks_to_sample = checked.get("n", 1) > 1 or given.keys() & {"top_p", "top_k", "min_p"}
        checked["temperature"] = 1.0 if asks_to_sample else 0.0
    sampling = SamplingParams(**checked)
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise InvalidRequestError(
            f"min_tokens ({sampling.min_tokens}) is above max_tokens ({sampling.max_tokens})."
        )
    if sampling.logprobs_mode != "raw" and sampling.logprobs is None:
        raise InvalidRequestError(
            "logprobs_mode='processed' has no effect without logprobs: give logprobs=0 or more. "
            "The prompt's logprobs are always raw."
        )
    return sampling


def _without_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    """Fold OpenAI's spellings into ours."""
    values = dict(given)
    if "max_completion_tokens" in values:
        alias = checks.integer("max_completion_tokens", values.pop("max_completion_tokens"))
        if checks.integer("max_tokens", values.setdefault("max_tokens", alias)) != alias:
            raise InvalidRequestError("max_tokens and max_completion_tokens differ: give one.")
    if "top_logprobs" in values:
        if not checks.is_true(values.get("logprobs", True)):
            raise InvalidRequestError("top_logprobs goes with logprobs=True; or give logprobs=k.")
        top = values.pop("top_logprobs")
        values["logprobs"] = checks.integer("top_logprobs", top, 0, MAX_TOP_LOGPROBS)
    return values


def _rules(vocab_size: int) -> dict[str, Callable[[str, Any], Any]]:
    def alternatives(name: str, value: Any) -> int | None:
        if checks.is_flag(value):
            return 0 if value else None
        return checks.integer(name, value, 0, min(MAX_TOP_LOGPROBS, vocab_size))

    return {
        "max_tokens": checks.integer,
        "min_tokens": checks.integer,
        "temperature": lambda name, value: checks.number(name, value, 0, 10**9),
        "top_p": lambda name, value: checks.number(name, value, 0, 1),
        "top_k": lambda name, value: min(max(checks.integer(name, value, -1), 0), vocab_size),
        "min_p": lambda name, value: checks.number(name, value, 0, 1),
        "seed": lambda name, value: checks.integer(name, value, -math.inf),
        "n": lambda name, value: checks.integer(name, value, 1, MAX_SAMPLES),
        "presence_penalty": lambda name, value: checks.number(name, value, -(10**9), 10**9),
        "frequency_penalty": lambda name, value: checks.number(name, value, -(10**9), 10**9),
        "repetition_penalty": lambda name, value: checks.positive(name, value, 10**9),
        "logit_bias": lambda name, value: _logit_bias(name, value, vocab_size),
        "allowed_token_ids": lambda name, value: _allowed_token_ids(name, value, vocab_size),
        "bad_words": _bad_words,
        "stop": _stop_strings,
        "stop_token_ids": lambda name, value: tuple(
            checks.token_ids(name, value, vocab_size, vocab_size)
        ),
        "ignore_eos": checks.flag,
        "skip_special_tokens": checks.flag,
        "include_stop": checks.flag,
        "timeout": lambda name, value: checks.positive(name, value, 10**9),
        "logprobs": alternatives,
        "logprobs_mode": _logprobs_mode,
        "prompt_logprobs": alternatives,
        "hidden_states": lambda name, value: tuple(
            checks.integer(name, layer, -math.inf) for layer in checks.items(name, value, 4096)
        ),
        "logits_processors": _processors,
        "truncate_prompt_tokens": lambda name, value: checks.integer(name, value, 1),
    }


def _logit_bias(name: str, value: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.invalid(name, "a dict from token id to number", value)
    # JSON, and so OpenAI's form, has only strings for keys.
    keys = (int(key) if isinstance(key, str) and key.isdecimal() else key for key in value)
    tokens = checks.token_ids(name, keys, vocab_size, vocab_size)
    return {
        token: -math.inf if bias == -math.inf else checks.number(f"{name}[{token}]", bias)
        for token, bias in zip(tokens, value.values(), strict=True)
    }


def _allowed_token_ids(name: str, value: Any, vocab_size: int) -> tuple[int, ...]:
    if not (allowed := checks.token_ids(name, value, vocab_size, 16 * vocab_size)):
        raise InvalidRequestError(f"{name} is empty, so no token could be sampled.")
    return tuple(sorted(set(allowed)))


def _bad_words(name: str, value: Any) -> tuple[str, ...]:
    words = checks.items(name, [value] if isinstance(value, str) else value, MAX_BAD_WORDS)
    for word in words:
        if not isinstance(word, str) or not 0 < len(word) <= MAX_STOP_LENGTH:
            wanted = f"a string of 1 to {MAX_STOP_LENGTH:,} characters"
            raise checks.invalid(f"Each of {name}", wanted, word)
    return tuple(sorted(set(words)))


def _logprobs_mode(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in ("raw", "processed"):
        raise checks.invalid(name, "'raw' or 'processed'", value)
    return value


def _stop_strings(name: str, value: Any) -> tuple[str, ...]:
    listed = [value] if isinstance(value, str) else value
    stops = checks.items(name, listed, MAX_STOP_STRINGS)
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
            wanted = f"a string of 1 to {MAX_STOP_LENGTH:,} characters"
            raise checks.invalid(f"Each {name}", wanted, stop)
    return tuple(stops)


def _processors(name: str, value: Any) -> tuple[LogitsProcessor, ...]:
    processors = checks.items(name, value, MAX_LOGITS_PROCESSORS)
    for processor in processors:
        if not callable(processor):
            raise checks.invalid(f"Each of {name}", "a function f(output_ids, logits)", processor)
    return tuple(processors)
