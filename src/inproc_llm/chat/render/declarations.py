"""Tools' schemas for gpt-oss and Gemma 4, whose prompts show only some keywords.

A grammar holds the model to the whole schema, so it has to be shown the keys and values that
those keywords would hide.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from ..schemas import Schema, inlined, map_children, subschemas

_NOTES = ("description", "default")


def for_harmony(parameters: Schema, *, template: bool) -> Schema:
    """Both renderers print a list of types as it stands, so what they would hide goes there."""

    def declared(part: Schema) -> Schema:
        plain_object = part.get("type") == "object" and "oneOf" not in part
        inside = [part] if plain_object else list(subschemas(part))
        if not any(map(_hidden, inside)) and not (template and _hidden_by_template(part)):
            return _map_properties(part, declared)
        return {"type": [_typescript(part)], **{key: part[key] for key in _NOTES if key in part}}

    return _map_properties(_arguments(parameters), declared)


def for_gemma(parameters: Schema) -> Schema:
    """What Gemma's template has no keyword for goes into the description."""

    def declared(part: Schema) -> Schema:
        part = dict(part)
        types = [name for name in _types(part) if name != "null"]
        if isinstance(part.get("type"), list) and len(types) == 1 and _hidden(part):
            part |= {"nullable": "null" in part["type"], "type": types[0]}
        if isinstance(values := part.get("enum"), list):
            texts = [value for value in values if isinstance(value, str)]
            if texts and len(texts) + values.count(None) == len(values):
                part |= {"type": "string", "enum": texts}
                part |= {"nullable": True} if None in values else {}
        if _hidden(part) or "oneOf" in part:
            note = f"Type: {' '.join(_typescript(part).split())}"
            part["description"] = f"{part.get('description', '')} {note}".lstrip()
        if isinstance(part.get("items"), dict):
            part["items"] = _map_properties(part["items"], declared)
        return _map_properties(part, declared)

    return _map_properties(_arguments(parameters), declared)


def _arguments(parameters: Schema) -> Schema:
    """The parameters as one plain object, since that is all that a declaration can show."""
    root = _simplified(parameters)
    if isinstance(root.get("oneOf"), list):
        root = _one_object(root)
    return {**root, "type": "object"} if isinstance(root.get("type"), list) else root


def _one_object(union: Schema) -> Schema:
    """An object with the keys of all alternatives. A key that they differ in has each type."""
    types: dict[str, list[Any]] = {}
    choices = [choice for choice in union["oneOf"] if isinstance(choice, dict)]
    for listed in map(_listed, choices):
        for key, member in listed.items():
            types[key] = known = types.get(key, [])
            known += [] if member in known else [member]
    merged = {key: each[0] if len(each) == 1 else {"oneOf": each} for key, each in types.items()}
    part = {key: value for key, value in union.items() if key != "oneOf"}
    if not merged:
        return part
    own = _listed(union)
    return {**part, "type": "object", "properties": {**own, **merged, **own}}


def _listed(part: Schema) -> Schema:
    listed = part.get("properties")
    return listed if isinstance(listed, dict) else {}


def _simplified(root: Schema) -> Schema:
    """A copy with references written out, and with `const`, `anyOf` and `allOf` rewritten."""

    def simplify(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        part = map_children(part, simplify)
        if "const" in part:
            part["enum"] = [part.pop("const")]
        if isinstance(part.get("anyOf"), list):
            choices = part.pop("anyOf")
            others = [choice for choice in choices if choice != {"type": "null"}]
            alone = len(others) == 1 and isinstance(others[0], dict)
            part = {**(others[0] if alone else {"oneOf": others}), **part}
            if len(others) < len(choices):
                part["nullable"] = True
        for other in part.pop("allOf") if isinstance(part.get("allOf"), list) else ():
            part = _merged(part, other) if isinstance(other, dict) else part
        # The renderers would show the alternatives in place of the keys beside them.
        return _one_object(part) if _listed(part) and isinstance(part.get("oneOf"), list) else part

    result: Schema = simplify(inlined(root))
    return result


def _merged(part: Schema, other: Schema) -> Schema:
    merged = {**other, **part}
    if isinstance(part.get("properties"), dict) and isinstance(other.get("properties"), dict):
        merged["properties"] = part["properties"] | other["properties"]
    if isinstance(part.get("required"), list) and isinstance(other.get("required"), list):
        merged["required"] = part["required"] + other["required"]
    return merged


def _map_properties(part: Schema, change: Callable[[Schema], Schema]) -> Schema:
    if not isinstance(listed := part.get("properties"), dict):
        return part
    changed = {key: change(one) if isinstance(one, dict) else one for key, one in listed.items()}
    return {**part, "properties": changed}


def _hidden(part: Schema) -> bool:
    """Whether the renderers would leave out this schema's own keys or values."""
    named, values = part.get("type"), part.get("enum")
    if isinstance(values, list):
        return named != "string" or not all(isinstance(value, str) for value in values)
    if _tuple(part) or ((_values(part) or _names(part)) and not part.get("properties")):
        return True
    has_parts = part.get("properties") or part.get("items")
    return bool(has_parts) and not isinstance(named, str)


def _hidden_by_template(part: Schema) -> bool:
    # The template also fails on a default beside these, unless it is a string.
    if part.keys() & {"enum", "oneOf"} and not isinstance(part.get("default", ""), str):
        return True
    # It writes `string[]` for items with an enum, and `any[]` for all but the shortest objects.
    return any(item.keys() & {"enum", "properties"} for item in subschemas(part.get("items")))


def _types(part: Schema) -> list[Any]:
    implied = "object" if "properties" in part else "array" if "items" in part else "any"
    named = part.get("type", implied)
    return named if isinstance(named, list) else [named]


def _tuple(part: Schema) -> list[Any]:
    items = part.get("prefixItems", part.get("items"))
    return items if isinstance(items, list) else []


def _values(part: Schema) -> Any:
    values = part.get("additionalProperties")
    return values if isinstance(values, dict) else None


def _names(part: Schema) -> Any:
    """The schema of an object's keys, if it lists them."""
    names = part.get("propertyNames")
    return names if isinstance(names, dict) and isinstance(names.get("enum"), list) else None


def _typescript(part: Any) -> str:
    if not isinstance(part, dict):
        return "any"
    if isinstance(part.get("enum"), list):
        choices = [json.dumps(value, ensure_ascii=False) for value in part["enum"]]
    elif isinstance(part.get("oneOf"), list):
        choices = list(map(_typescript, part["oneOf"]))
    else:
        choices = [_of_type(part, str(name)) for name in _types(part)]
    return " | ".join(dict.fromkeys([*choices, *(["null"] if part.get("nullable") else [])]))


def _of_type(part: Schema, name: str) -> str:
    if name == "array" and (items := _tuple(part)):
        return f"[{', '.join(map(_typescript, items))}]"
    if name == "array":
        item = _typescript(part.get("items"))
        return f"({item})[]" if " | " in item else f"{item}[]"
    if name == "object" and (listed := part.get("properties")) and isinstance(listed, dict):
        required = part["required"] if isinstance(part.get("required"), list) else []
        lines = []
        for key, member in listed.items():
            if isinstance(member, dict) and member.get("description"):
                lines.append(f"/* {member['description']} */")
            lines.append(f"{key}{'' if key in required else '?'}: {_typescript(member)},")
        return "\n".join(["{", *lines, "}"])
    if name == "object" and _names(part):
        return f"{{ [key in {_typescript(_names(part))}]?: {_typescript(_values(part))} }}"
    if name == "object" and _values(part):
        return f"{{ [key: string]: {_typescript(_values(part))} }}"
    return "number" if name == "integer" else name
