"""Checks a row of checkpoint format 1 against the `response_format` that is now given."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ..chat.prompt import Prompt
from ..frontend.runtime import ParsedRequest
from ..results import Choice, Reply


def fits_format(reply: Reply, parsed: ParsedRequest, prompt: Prompt) -> bool:
    """Whether a reply that was found by its version 1 key can be one for the format now given.

    That key held a dict whole, a Pydantic class's schema, and only the name of any other type.
    """
    kind = parsed.given.get("response_format")
    if kind is None or isinstance(kind, Mapping):
        return True
    if isinstance(kind, type) and hasattr(kind, "model_json_schema"):
        # The schema does not say whether a time needs an offset, so parsing can still fail.
        doubtful = [c for c in reply.choices if c.finish_reason == "stop" and c.parsed is None]
    else:
        doubtful = reply.choices
    # The grammar can judge a reply that was cut off, but it is stricter than the one that wrote
    # the row: it bounds the digits of a time, for one.
    return all(_is_allowed(choice, prompt) or _is_value(choice.text, kind) for choice in doubtful)


def _is_allowed(choice: Choice, prompt: Prompt) -> bool:
    if prompt.new_guide is None:
        return True
    guide = prompt.new_guide()
    for place, token in enumerate(choice.token_ids):
        if place:
            guide.advance(choice.token_ids[place - 1])
        mask = guide.mask()
        if mask is not None and not mask[token // 8] >> token % 8 & 1:
            return False
    return True


def _is_value(text: str, kind: Any) -> bool:
    """Whether a text is a value of a type, with nothing converted and no key dropped."""
    import pydantic

    adapter = pydantic.TypeAdapter(kind)
    try:
        value = adapter.validate_json(text, strict=True)
        return _has_keys_of(
            adapter.dump_python(value, mode="json", by_alias=True), json.loads(text)
        )
    except Exception:  # A type's own validators may raise anything.
        return False


def _has_keys_of(kept: Any, written: Any) -> bool:
    if isinstance(written, dict):
        return all(key in kept and _has_keys_of(kept[key], written[key]) for key in written)
    return not isinstance(written, list) or all(map(_has_keys_of, kept, written))
