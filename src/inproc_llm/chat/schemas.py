"""Walking and rewriting JSON schemas."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SINGLE = (
    *("items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
# Tools that were written by hand, and benchmarks, name types as Python and Java do.
_TYPE_NAMES = {
    name: type_
    for type_, others in {
        "object": ("dict", "map", "hashmap"),
        "array": ("list", "tuple", "set", "arraylist"),
        "string": ("str", "char"),
        "integer": ("int", "long"),
        "number": ("float", "double"),
        "boolean": ("bool",),
        "null": ("none", "nonetype"),
        "any": ("",),
    }.items()
    for name in (type_, *others)
}
_MOST_INLINED = 2000
_NUMERALS = {"int": "^-?[0-9]+$", "float": r"^[+-]?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?$"}


def children(schema: Schema) -> list[Any]:
    """The schemas directly inside `schema`."""
    inside: list[Any] = []
    map_children(schema, inside.append)
    return inside


def subschemas(schema: Any) -> Iterator[Schema]:
    """`schema` and every schema inside it."""
    if isinstance(schema, dict):
        yield schema
        for child in children(schema):
            yield from subschemas(child)


def with_json_types(schema: Schema) -> Schema:
    """One schema with JSON's names for its types. The schemas inside it stay as they are."""
    named = schema.get("type")
    given: list[Any] = named if isinstance(named, list) else [named]
    if not all(isinstance(name, str) for name in given):
        return schema
    names = [_TYPE_NAMES.get(name.lower(), name) for name in given]
    if "any" in names:
        return {key: value for key, value in schema.items() if key != "type"}
    return {**schema, "type": names if isinstance(named, list) else names[0]}


def with_json_types_throughout(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return map_children(with_json_types(schema), with_json_types_throughout)


def typed_schema(adapter: Any) -> Schema:
    """The schema of a Pydantic `TypeAdapter`, with rules that Pydantic checks but does not tell."""
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def datetime_schema(self, schema: Any) -> Schema:
            kind = schema.get("tz_constraint")
            prefix = f"{kind}-" if kind in ("naive", "aware") else ""
            return {**super().datetime_schema(schema), "format": f"{prefix}date-time"}

        def decimal_schema(self, schema: Any) -> Schema:
            found = super().decimal_schema(schema)
            for choice in found.get("anyOf", ()):
                if choice.get("type") == "string":
                    choice.setdefault("pattern", _NUMERALS["float"])
            return found

        def dict_schema(self, schema: Any) -> Schema:
            found = super().dict_schema(schema)
            if pattern := _NUMERALS.get(schema.get("keys_schema", {}).get("type")):
                found.setdefault("propertyNames", {"pattern": pattern})
            return found

    found: Schema = adapter.json_schema(schema_generator=Generator)
    return found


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
        return map_children(kept, lambda child: inline(child, (*path, None)))

    result: Schema = inline(root, ())
    if any("$ref" in part for part in subschemas(result)):
        result |= {key: root[key] for key in ("$defs", "definitions") if key in root}
    return result


def json_type(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else names.get(type(value), "object")


def map_children(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            copy[key] = {name: change(child) for name, child in value.items()}
        elif key in _LISTED and isinstance(value, list):
            copy[key] = [change(child) for child in value]
        elif key in _SINGLE:
            copy[key] = change(value)
    return copy
