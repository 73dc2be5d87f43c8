"""The keys of a checkpoint's rows: hashes of everything that decides a reply."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ..chat.functions import Function
from ..chat.prompt import Prompt
from ..chat.render.template import template_text
from ..chat.schemas import typed_schema
from ..engine.loader.identity import config_facts, vocabulary_digest
from ..errors import InvalidRequestError
from ..frontend.runtime import ParsedRequest, Runtime
from ..options import SamplingParams
from ..settings import Settings
from ..utils.once import Once

_UNSTORABLE = ("hidden_states", "logits_processors")
_SAMPLING = frozenset(field.name for field in dataclasses.fields(SamplingParams))
_DEFAULTS = {name: getattr(SamplingParams(), name) for name in _SAMPLING - {"timeout"}}
# These may come from a set, whose order differs from one process to the next.
_UNORDERED = {"stop", "stop_token_ids", "logit_bias"}
# Other spellings of sampling options, and options that act through the prompt's ids or the adapter.
_KNOWN_ELSEWHERE = {
    *("max_completion_tokens", "top_logprobs"),
    *("documents", "chat_template_kwargs", "add_special_tokens", "lora"),
}
# These change no reply, or show in another part of the key. Any other setting counts.
_NEUTRAL_SETTINGS = {
    *("device", "device_map", "dtype", "quantize", "backend", "max_context", "kv_cache_tokens"),
    *("max_running", "max_waiting", "max_batch_tokens", "prefix_cache", "graphs", "speculate"),
    *("draft_tokens", "chat_template", "chat_format", "tokenizer", "revision", "token"),
    *("trust_remote_code", "seed", "gguf_file", "max_loras"),
    *("fetch_images", "mm_processor_kwargs"),
}
_MOST_CACHED_SCHEMAS = 1024


def check_storable(sampling: SamplingParams) -> None:
    for name in _UNSTORABLE:
        if getattr(sampling, name):
            raise InvalidRequestError(
                f"{name} cannot be stored or compared, so it does not go with a checkpoint. "
                "Drop one of the two."
            )


class RowKeys:
    """Computes the keys of one batch's rows, and remembers the slow parts."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._model = Once(partial(_model_digest, runtime))
        self._settings = _deciding_settings(runtime.settings)
        self._schemas: dict[tuple[Any, int], tuple[Any, Any]] = {}

    def key(self, row: int, parsed: ParsedRequest, prompt: Prompt) -> str:
        options = self._options(parsed)
        # A type or a function counts by its schema, of which a prompt shows a part at most.
        if not isinstance(given := options.get("response_format"), Mapping | None):
            options["response_format"] = self._schema(_type_schema, given)
        if "tools" in options:
            options["tools"] = [
                self._schema(_function_schema, tool) if callable(tool) else tool
                for tool in options["tools"]
            ]
        if "chat_template" in options:  # A file's text also decides how the output is read.
            options["chat_template"] = template_text(options["chat_template"])
        facts = [self._model(), *self._facts(row, parsed, prompt, options)]
        return _hash(json.dumps(facts, default=_comparable))

    def version_1_key(self, row: int, parsed: ParsedRequest, prompt: Prompt) -> str | None:
        """The key that format version 1 gave this row, or None if it could not store it."""
        facts = self._facts(row, parsed, prompt, self._options(parsed))
        try:
            return _hash(json.dumps(facts, default=_comparable))
        except (RecursionError, TypeError):  # As for `list[int]`.
            return None

    def _options(self, parsed: ParsedRequest) -> dict[str, Any]:
        sampling, seed = parsed.sampling, self._runtime.settings.seed
        check_storable(sampling)
        # Defaults are left out, so that a release with a new option or setting keeps the old keys.
        options = self._settings | {
            name: value
            for name, default in _DEFAULTS.items()
            if (value := getattr(sampling, name)) != default
        }
        for name in options.keys() & _UNORDERED:
            value = options[name]
            options[name] = sorted(value.items() if isinstance(value, Mapping) else value)
        for name in parsed.given.keys() - _SAMPLING - _KNOWN_ELSEWHERE:
            options[name] = parsed.given[name]
        if parsed.adapter is not None:  # Its name may change, and may stand for other weights.
            options["lora"] = parsed.adapter.digest
        if seed is not None and sampling.seed is None and sampling.temperature:
            options["settings.seed"] = seed
        return options

    def _facts(
        self, row: int, parsed: ParsedRequest, prompt: Prompt, options: Mapping[str, Any]
    ) -> list[Any]:
        """What both versions hash. It must not change, or stored rows would run again."""
        runtime = self._runtime
        if prompt.images and runtime.vision is not None:
            # Two images of one size have the same ids.
            digests = [image.picture.digest.hex() for image in prompt.images]
            options = {**options, "images": [runtime.vision.identity, *digests]}
        return [
            row,
            runtime.engine.weights_id,
            runtime.engine.sizes.max_context,
            runtime.chat_processor.format_name if parsed.chat else None,
            sorted(prompt.end_token_ids),
            prompt.token_ids,
            [[name, options[name]] for name in sorted(options)],
        ]

    def _schema(self, build: Callable[[Any], Any], value: Any) -> Any:
        if (known := self._schemas.get((build, id(value)))) is None:
            if len(self._schemas) >= _MOST_CACHED_SCHEMAS:
                self._schemas.clear()
            # Keeping the value reserves its id.
            known = self._schemas[build, id(value)] = value, build(value)
        return known[1]


def _model_digest(runtime: Runtime) -> str:
    """What decides a model's replies besides `Engine.weights_id`.

    That id stays as it is, because workers of different releases compare it.
    """
    facts = [config_facts(runtime.info.config), vocabulary_digest(runtime.tokenizer)]
    return _hash(json.dumps(facts, sort_keys=True, default=str))


def _deciding_settings(settings: Settings) -> dict[str, Any]:
    return {
        f"settings.{field.name}": value
        for field in dataclasses.fields(settings)
        if field.name not in _NEUTRAL_SETTINGS
        and (value := getattr(settings, field.name)) != field.default
    }


def _type_schema(kind: Any) -> Any:
    import pydantic

    return typed_schema(pydantic.TypeAdapter(kind))


def _function_schema(tool: Callable[..., Any]) -> Any:
    function = Function(tool)
    return [function.name, function.exact_schema]


def _comparable(value: Any) -> Any:
    """A JSON stand-in for an option's value, which is the same in every process."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Iterable):
        return list(value)
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return str(value)


def _hash(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
