"""What a schema admits, as alternatives that each have one type or one value."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import limits
from ..schemas import Schema
from .lark import UnenforceableError
from .standard import TYPES, has_type, standard
from .validation import Validator, matches

_COMBINING = {"$ref", "$defs", "allOf", "anyOf", "oneOf"}
# With one of these an object may need keys that it does not list.
_OPENING = {"additionalProperties", "patternProperties", "dependentSchemas", "if"}
# Generators write the largest integer for "no limit". No reply is as long, and llguidance refuses.
_UNREACHABLE = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Shape:
    """The values of one `kind`, a JSON type or "const", that fit all of `parts`."""

    kind: str
    parts: tuple[Schema, ...] = ()
    value: Any = None

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def span(self, noun: str) -> tuple[int, float]:
        """The least and the greatest "Length", or number of "Items" or "Properties"."""
        least = max(map(int, self.each(f"min{noun}")), default=0)
        most = min(map(int, self.each(f"max{noun}")), default=math.inf)
        return least, most if most < _UNREACHABLE else math.inf

    def item(self, place: int) -> list[Any]:
        """The schemas of an array's item."""
        return [
            prefix[place] if place < len(prefix) else part.get("items", True)
            for part in self.parts
            for prefix in [part.get("prefixItems", ())]
        ]

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.each("required") for key in keys)

    @cached_property
    def listed(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.each("properties") for key in keys)

    @cached_property
    def needs(self) -> list[tuple[str, str]]:
        """Pairs of keys, of which the first may only be there with the second."""
        rules = self.each("dependentRequired")
        return [(key, other) for rule in rules for key in rule for other in rule[key]]

    def member(self, key: str) -> list[Any]:
        """The schemas of an object's value at `key`."""
        found = []
        for part in self.parts:
            keyed = part.get("patternProperties", {})
            own = [schema for pattern, schema in keyed.items() if matches(pattern, key)]
            own += [part["properties"][key]] if key in part.get("properties", ()) else []
            found += own or [part.get("additionalProperties", True)]
        return found

    def unlisted(self) -> Iterator[tuple[list[str], list[str], list[Any]]]:
        """Each class of further keys: the patterns that it matches and does not, and its schemas.

        An object that lists its keys has no others unless it says so. What that admits is still
        valid, and a model cannot ramble on with keys of its own.
        """
        if (
            self.listed
            and self.required.keys() <= self.listed.keys()
            and self.span("Properties")[0] <= len(self.listed)
            and not any(part.keys() & _OPENING for part in self.parts)
        ):
            return
        patterns = list(dict.fromkeys(p for keyed in self.each("patternProperties") for p in keyed))
        for place, pattern in enumerate(patterns):
            schemas = [
                part["patternProperties"].get(pattern, True)
                if "patternProperties" in part
                else part.get("additionalProperties", True)
                for part in self.parts
            ]
            yield [pattern], patterns[:place], schemas
        yield [], patterns, self.each("additionalProperties")


class Shapes:
    """Resolves the references and combinations of one schema."""

    def __init__(self, schema: Schema) -> None:
        self.root = standard(schema)
        self.loose: set[str] = set()
        """The keywords met so far that the shapes do not, or not wholly, express."""
        self._room = limits.MAX_SCHEMA_STEPS

    @cached_property
    def validator(self) -> Validator:
        return Validator(self.root)

    def of(self, schemas: Sequence[Any]) -> list[Shape]:
        """The alternatives for a value that has to fit all of `schemas`."""
        return [shape for parts in self._conjunctions(schemas) for shape in self._typed(parts)]

    def _conjunctions(self, schemas: Sequence[Any]) -> Iterator[list[Schema]]:
        paths: list[tuple[dict[int, Schema], list[Any]]] = [({}, list(reversed(schemas)))]
        while paths:
            taken, waiting = paths.pop()
            while waiting:
                self._spend(1)
                if (part := waiting.pop()) is False:
                    break
                if isinstance(part, list):
                    # A list is a choice, and each of its members goes on along a path of its own.
                    self._spend(len(part) * (len(taken) + len(waiting)) // 10)
                    paths += [(dict(taken), [*waiting, choice]) for choice in reversed(part)]
                    break
                if part is not True and id(part) not in taken:
                    taken[id(part)] = part
                    waiting += reversed(self._inside(part))
            else:
                yield [part for part in taken.values() if part.keys() - _COMBINING]

    def _inside(self, part: Schema) -> list[Any]:
        inside = [self.root["$defs"][part["$ref"].rpartition("/")[2]]] if "$ref" in part else []
        if "oneOf" in part and not self._exclusive(part):
            self.loose.add("oneOf")
        choices = (part[keyword] for keyword in ("anyOf", "oneOf") if keyword in part)
        return [*inside, *part.get("allOf", ()), *choices]

    def _exclusive(self, union: Schema) -> bool:
        """Whether a `oneOf`'s members plainly differ: in type, in value, or in a required tag."""

        def resolved(part: Any) -> Schema:
            if isinstance(part, dict) and "$ref" in part:
                part = self.root["$defs"][part["$ref"].rpartition("/")[2]]
            return part if isinstance(part, dict) else {}

        def differ(parts: list[Schema]) -> bool:
            types = [p.get("type", TYPES) for p in parts]
            names = [name.replace("integer", "number") for each in types for name in each]
            values = [[p["const"]] if "const" in p else p.get("enum") for p in parts]
            texts = [json.dumps(value) for each in values for value in each or ()]
            return len(set(names)) == len(names) or (all(values) and len({*texts}) == len(texts))

        members = list(map(resolved, union["oneOf"]))
        tags = [{*union.get("required", ()), *member.get("required", ())} for member in members]
        return differ(members) or any(
            differ([resolved(member.get("properties", {}).get(tag)) for member in members])
            for tag in set.intersection(*tags)
        )

    def _typed(self, parts: list[Schema]) -> list[Shape]:
        whole = Shape("any", tuple(parts))
        kinds = {*TYPES, "integer"}
        for named in whole.each("type"):
            kinds &= {*named, "integer"} if "number" in named else {*named}
        if lists := [[value] for value in whole.each("const")] + whole.each("enum"):
            return [Shape("const", value=value) for value in self._constants(parts, lists, kinds)]
        for barred in whole.each("not"):
            if barred is True or barred == {}:
                return []
            if barred and barred.keys() == {"type"} and "integer" not in barred["type"]:
                kinds -= {*barred["type"], *(["integer"] if "number" in barred["type"] else [])}
            elif barred:
                self.loose.add("not")
        kinds -= {"integer"} if "number" in kinds else set()
        return [Shape(kind, whole.parts) for kind in (*TYPES, "integer") if kind in kinds]

    def _constants(self, parts: list[Schema], lists: list[Any], kinds: set[str]) -> Iterator[Any]:
        first, *others = lists
        self._spend(len(first) * (1 + sum(map(len, others))) // 10)
        plain = {*_COMBINING, "type", "enum", "const"}
        rest = [{"enum": other} for other in others]
        rest += [
            {keyword: part[keyword] for keyword in part if keyword not in plain}
            for part in parts
            if part.keys() - plain
        ]
        for value in first:
            if has_type(value, kinds) and all(self.validator.admits(p, value) for p in rest):
                yield value

    def _spend(self, steps: int) -> None:
        self._room -= steps
        if self._room < 0:
            raise UnenforceableError(
                f"its alternatives take more than the limit of {limits.MAX_SCHEMA_STEPS:,} steps "
                "to work out"
            )
