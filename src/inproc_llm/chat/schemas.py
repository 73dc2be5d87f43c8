"""Rewritings of JSON schemas: for grammars, and for prompts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from . import limits

Schema = dict[str, Any]

_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties")
_COMBINING = {"anyOf", "oneOf", "allOf", "$ref"}
_MOST_INLINED = 2000


def children(schema: Schema) -> list[Any]:
    """The schemas directly inside `schema`."""
    inside: list[Any] = []
    _map_children(schema, inside.append)
    return inside


def subschemas(schema: Any) -> Iterator[Schema]:
    """`schema` and every schema inside it."""
    if isinstance(schema, dict):
        yield schema
        for child in children(schema):
            yield from subschemas(child)


def closed(schema: Schema) -> Schema:
    """A copy whose objects have only the properties that they list, unless they say otherwise.

    What it admits is still valid, and a model cannot ramble on with keys of its own.
    """
    # Where several schemas describe one object, each lists only some of its keys.
    for part in subschemas(schema):
        if "allOf" in part or (part.keys() & _COMBINING and {"properties", "required"} & {*part}):
            return schema
        # Closing would make alternatives that overlap look exclusive.
        if "oneOf" in part and "discriminator" not in part:
            return schema

    def close(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        part = _map_children(part, close)
        listed, required = part.get("properties"), part.get("required", [])
        if (
            listed
            and isinstance(listed, dict)
            and isinstance(required, list)
            and all(isinstance(key, str) and key in listed for key in required)
            and not part.keys() & {"patternProperties", "minProperties"}
        ):
            part.setdefault("additionalProperties", False)
        return part

    result: Schema = close(schema)
    return result


def follow(reference: Any, root: Schema) -> Schema | None:
    """What a local `$ref` points to."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(place): member for place, member in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return {} if target is True else target if isinstance(target, dict) else None


def inlined(root: Schema) -> Schema:
    """A copy for a model to read: without titles, and with references written out.

    References that recur, or are too many to write out, stay with their definitions.
    """
    room = _MOST_INLINED

    def inline(part: Any, path: tuple[Any, ...]) -> Any:
        nonlocal room
        if not isinstance(part, dict):
            return part
        room -= 1
        reference = part.get("$ref")
        target = follow(reference, root)
        if target is not None and reference not in path and room > 0 and len(path) < 30:
            beside = {key: value for key, value in part.items() if key != "$ref"}
            return inline({**target, **beside}, (*path, reference))
        kept = {key: part[key] for key in part if key not in ("title", "$defs", "definitions")}
        return _map_children(kept, lambda child: inline(child, (*path, None)))

    result: Schema = inline(root, ())
    if any("$ref" in part for part in subschemas(result)):
        result |= {key: root[key] for key in ("$defs", "definitions") if key in root}
    return result


def simplified(root: Schema) -> Schema:
    """A copy in the keywords that Harmony and Gemma show; they print others as `any`."""

    def simplify(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        part = _map_children(part, simplify)
        if "const" in part:
            part["enum"] = [part.pop("const")]
        if isinstance(part.get("anyOf"), list):
            choices = part.pop("anyOf")
            others = [choice for choice in choices if choice != {"type": "null"}]
            alone = len(others) == 1 and isinstance(others[0], dict)
            part = {**(others[0] if alone else {"oneOf": others}), **part}
            if len(others) < len(choices):
                part["nullable"] = True
        return part

    result: Schema = simplify(inlined(root))
    return result


def types_of(schema: Any, root: Schema) -> set[str] | None:
    """The JSON types that a schema admits, or None if it does not say."""
    found: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        part = waiting.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if not isinstance(part, dict) or len(seen) > limits.MAX_CHOICES:
            return None
        values = [part["const"]] if "const" in part else part.get("enum")
        choices = part.get("anyOf") or part.get("oneOf") or part.get("allOf")
        if isinstance(values, list):
            found.update(map(json_type, values))
        elif named := part.get("type"):
            found.update(map(str, named if isinstance(named, list) else [named]))
        else:
            waiting += choices if isinstance(choices, list) else [follow(part.get("$ref"), root)]
    return found | {"integer"} if "number" in found else found


def json_type(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def _map_children(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            copy[key] = {name: change(child) for name, child in value.items()}
        elif key in _LISTED and isinstance(value, list):
            copy[key] = [change(child) for child in value]
        elif key in _SINGLE:
            copy[key] = change(value)
    return copy
