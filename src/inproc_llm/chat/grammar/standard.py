"""Bringing the many dialects of JSON Schema into one, that of draft 2020-12."""

from __future__ import annotations

from typing import Any

from ..schemas import Schema, follow, json_type, map_children, subschemas, with_json_types
from .lark import UnenforceableError

TYPES = ("string", "number", "boolean", "null", "array", "object")
_NUMBER = (int, float)
_SCHEMA = (dict, bool)
# What each keyword must hold. Any other keyword is an annotation.
_KEYWORDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "multipleOf"), _NUMBER),
    **dict.fromkeys(("minProperties", "maxProperties", "minContains", "maxContains"), _NUMBER),
    **dict.fromkeys(("type", "enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"), list),
    **dict.fromkeys(("properties", "patternProperties", "dependentRequired"), dict),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames", "contains"), _SCHEMA),
    **dict.fromkeys(("not", "if", "then", "else"), _SCHEMA),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), _SCHEMA),
    **dict.fromkeys(("pattern", "format", "$ref"), str),
    "dependentSchemas": dict,
    "uniqueItems": bool,
    "const": object,
}


def standard(root: Schema) -> Schema:
    """A copy without annotations, in which every `$ref` names an entry of the root's `$defs`."""
    places: dict[str, int] = {}
    targets: list[Schema] = []

    def rewrite(part: Any) -> Any:
        if isinstance(part, bool):
            return part
        if not isinstance(part, dict):
            raise UnenforceableError(f"it has {str(part)[:100]!r} in place of a schema")
        part = map_children(_checked(_modern(part)), rewrite)
        if (reference := part.get("$ref")) is not None:
            if reference not in places:
                places[reference] = len(targets)
                targets.append(_target(reference, root))
            part["$ref"] = f"#/$defs/{places[reference]}"
        return part

    result: Schema = rewrite(root)
    # The list grows as its members' own references are found.
    result["$defs"] = {str(place): rewrite(target) for place, target in enumerate(targets)}
    return result


def _target(reference: str, root: Schema) -> Schema:
    own = root.get("$id", root.get("id"))
    local = reference.removeprefix(own.rstrip("#")) if isinstance(own, str) else reference
    if (found := follow(local or "#", root)) is not None:
        return found
    for part in subschemas(root):
        if local in (part.get("$id"), part.get("id"), f"#{part.get('$anchor')}"):
            return part
    raise UnenforceableError(f"its reference {reference[:100]!r} is no path to a part of it")


def _modern(given: Schema) -> Schema:
    """One schema, with the keywords of older drafts and of OpenAPI replaced."""
    part = {k: v for k, v in with_json_types(given).items() if v is not None or k == "const"}
    if isinstance(part.get("type"), str):
        part["type"] = [part["type"]]
    if part.get("properties") == []:
        # PHP and Lua write an empty object in this way.
        part["properties"] = {}
    if isinstance(part.get("items"), list):
        part["prefixItems"], part["items"] = part["items"], part.get("additionalItems", True)
    for strict, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(strict), bool) and part.pop(strict) and bound in part:
            part[strict] = part.pop(bound)
    if isinstance(part.get("dependencies"), dict):
        for key, needed in part["dependencies"].items():
            keyword = "dependentSchemas" if isinstance(needed, _SCHEMA) else "dependentRequired"
            needed = [needed] if isinstance(needed, str) else needed
            part[keyword] = {**part.get(keyword, {}), key: needed}
    if isinstance(part.get("required"), bool):
        del part["required"]
    if (more := _required_elsewhere(part)) and isinstance(part.setdefault("required", []), list):
        part["required"] = [*part["required"], *more]
    _settle_enum(part)
    if part.pop("nullable", None) is True:
        return {"anyOf": [part, {"type": "null"}]}
    return part


def _required_elsewhere(part: Schema) -> list[str]:
    """Draft 3 marks a property itself. A union's tag may have a default, yet has to be there."""
    listed, union = part.get("properties"), part.get("discriminator")
    members = listed.items() if isinstance(listed, dict) else ()
    keys = [k for k, v in members if isinstance(v, dict) and v.get("required") is True]
    tag = union.get("propertyName") if isinstance(union, dict) else None
    return [*keys, tag] if isinstance(tag, str) else keys


def _settle_enum(part: Schema) -> None:
    """Where no value of an `enum` has the stated type, the values are what the author meant."""
    values, types = part.get("enum"), part.get("type")
    if not (values and isinstance(values, list) and isinstance(types, list)):
        return
    if any(has_type(value, types) for value in values):
        return
    items = part.get("items", {})
    if types == ["array"] and isinstance(items, dict):
        part["items"] = {"enum": part.pop("enum"), **items}
    else:
        del part["type"]


def has_type(value: Any, types: Any) -> bool:
    whole = isinstance(value, float) and value.is_integer()
    name = "integer" if whole else json_type(value)
    return name in types or (name == "integer" and "number" in types)


def _checked(part: Schema) -> Schema:
    kept = {keyword: value for keyword, value in part.items() if keyword in _KEYWORDS}
    for keyword, value in kept.items():
        if not isinstance(value, _KEYWORDS[keyword]) or not _is_sound(keyword, value):
            raise UnenforceableError(f"its {keyword} cannot be {str(value)[:100]}")
    return kept


def _is_sound(keyword: str, value: Any) -> bool:
    if keyword == "type":
        return all(name in (*TYPES, "integer") for name in value)
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(key, str) for key in value)
    if keyword == "dependentRequired":
        return all(_is_sound("required", keys) for keys in value.values())
    if keyword.endswith(("Length", "Items", "Properties", "Contains")) and keyword[0] == "m":
        return bool(value >= 0 and value % 1 == 0)
    if keyword == "multipleOf":
        return bool(value > 0)
    return _KEYWORDS[keyword] is not _NUMBER or value == value
