"""The options that bind the answer: `response_format`, `regex`, `grammar` and `one_of`."""

from __future__ import annotations

import functools
import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any

from ...errors import InvalidRequestError
from ...utils import checks
from .. import limits
from ..schemas import Schema, typed_schema
from .lark import UnenforceableError, either, quoted, regex
from .limits import check_size
from .standard import standard
from .validation import Validator

logger = logging.getLogger(__name__)

_OPTIONS = ("response_format", "regex", "grammar", "one_of")
_SHAPES = (
    "a JSON schema, a Pydantic class, {'type': 'json_object'} or "
    "{'type': 'json_schema', 'json_schema': {'schema': ...}}"
)


@dataclass(frozen=True)
class Constraint:
    """A constraint on the whole answer.

    `source` is its Lark grammar or, for `response_format`, its schema as JSON text. `option` is the
    option that an error names if it is refused.
    """

    option: str
    source: str
    parse: Callable[[str], Any] | None = None


def read_constraint(given: Mapping[str, Any]) -> Constraint | None:
    chosen = [name for name in _OPTIONS if name in given]
    if chosen[:1] == ["response_format"] and _is_plain_text(given["response_format"]):
        del chosen[0]
    if not chosen:
        return None
    if len(chosen) > 1:
        raise InvalidRequestError(f"Give one constraint at a time, not {' and '.join(chosen)}.")
    [name] = chosen
    value = given[name]
    if name == "response_format":
        schema, load = _schema_and_loader(value)
        source = json.dumps(schema, ensure_ascii=False)
        return Constraint(name, source, functools.partial(_parse, load))
    if name == "one_of":
        return Constraint(name, f"start: CHOICE\nCHOICE: {_choices(value)}")
    text = limits.checked_text(name, value, limits.MAX_CONSTRAINT_CHARACTERS)
    if not text:
        raise InvalidRequestError(f"{name} is empty. Leave it out for free text.")
    return Constraint(name, f"start: {regex(text)}" if name == "regex" else _lark(text))


def _is_plain_text(response_format: Any) -> bool:
    return isinstance(response_format, Mapping) and dict(response_format) == {"type": "text"}


def _schema_and_loader(value: Any) -> tuple[Schema, Callable[[str], Any]]:
    load: Callable[[str], Any] | None = None
    is_class = isinstance(value, type | UnionType) or hasattr(value, "__origin__")
    if is_class:
        import pydantic

        try:
            adapter = pydantic.TypeAdapter(value)
            value, load = typed_schema(adapter), adapter.validate_json
        except pydantic.PydanticUserError as error:
            raise InvalidRequestError(f"response_format has no JSON schema: {error}") from error
    if not isinstance(value, Mapping):
        raise checks.invalid("response_format", _SHAPES, value)
    schema = limits.plain_copy("response_format", value, limits.MAX_CONSTRAINT_CHARACTERS)
    if schema.get("type") == "json_object":
        schema = schema.get("schema", {"type": "object"})
    elif schema.get("type") == "json_schema":
        wrapper = schema.get("json_schema", schema)
        schema = wrapper.get("schema") if isinstance(wrapper, dict) else None
    elif "schema" in schema or "json_schema" in schema:
        # As a schema this would admit anything, which cannot be what was meant.
        schema = None
    if not isinstance(schema, dict):
        raise checks.invalid("response_format", _SHAPES, value)
    try:
        return schema, load or functools.partial(_load_valid, Validator(standard(schema)))
    except UnenforceableError as error:
        raise InvalidRequestError(f"response_format cannot be enforced: {error}") from None


def _load_valid(validator: Validator, text: str) -> Any:
    value = json.loads(text)
    validator.check(value)
    return value


def _parse(load: Callable[[str], Any], text: str) -> Any:
    try:
        return load(text)
    except Exception as error:  # A class's own validators may raise anything.
        logger.warning("The answer could not be parsed, so .parsed is None: %.500s", error)
        return None


def _choices(value: Any) -> str:
    listed = checks.items("one_of", value, limits.MAX_CHOICES)
    choices = limits.plain_copy("one_of", listed, limits.MAX_CONSTRAINT_CHARACTERS)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise checks.invalid("one_of", "a list of at least one string", value)
    return either(map(quoted, dict.fromkeys(choices)))


def _lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if grammar.lstrip().startswith("{"):
        raise InvalidRequestError("grammar takes GBNF or Lark. For JSON, use response_format.")
    if not re.search(r"^[ \t]*[\w-]+\s*::=", grammar, re.M):
        return grammar
    try:
        check_size(grammar)
        return gbnf_to_lark(grammar)
    except UnenforceableError as error:
        raise InvalidRequestError(f"grammar cannot be enforced: {error}") from None
    except Exception as error:  # Its parser raises plain Exception.
        raise InvalidRequestError(f"grammar is not valid GBNF: {str(error)[:500]}") from error
