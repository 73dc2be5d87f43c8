"""Refusing grammars that would exhaust llguidance's stack or memory, and so end the process.

It has limits of its own, with these gaps: it follows chains of rules, of `$ref`s and of an object's
properties by unbounded recursion, and needs quadratic memory for optional parts in a row.
"""

from __future__ import annotations

import contextlib
import graphlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Set
from typing import Any

from .. import limits
from ..schemas import children, follow
from .lark import UnenforceableError

_OPAQUE = re.compile(r'%json\s*|"(?:[^"\\\n]|\\.)*+"?|/(?:[^/\\\n]|\\.)++/?|(?://|#).*')
_RULE = re.compile(r"^[ \t]*[?!]?([\w-]+)(?:\.\d+|\[[^\]\n]*\])*[ \t]*:", re.M)
_OPTIONAL_IN_RULE = re.compile(r"[?*]|(?<!<)\[|\{0*[,}]")
_OPTIONAL_IN_REGEX = re.compile(r"(?<![(\\])[?*]|\{0*[,}]|\(\||\|\)")
_DEFINITIONS = ("$defs", "definitions")


def check_size(grammar: str) -> None:
    """Check a Lark or GBNF grammar, and the JSON schemas inside it."""
    _, *parts = _RULE.split("".join(_outline(grammar)))
    bodies: dict[str, list[str]] = {}
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        bodies.setdefault(name, []).append(body)
    rules = {name: "".join(pieces) for name, pieces in bodies.items()}
    named = {
        name: [word for word in re.findall(r"[\w-]+", body) if word in rules]
        for name, body in rules.items()
    }
    uses = {name: set(words) for name, words in named.items()}
    depth = _deepest(uses, {name: 1 + _nesting(body) for name, body in rules.items()})
    _refuse_past(limits.MAX_RULE_DEPTH, depth, "levels of rules")

    # A terminal is written out wherever another terminal uses it.
    optional = {name: len(_OPTIONAL_IN_RULE.findall(body)) for name, body in rules.items()}
    for name in _used_first(uses):
        if name.isupper():
            optional[name] += sum(optional[word] for word in named[name])
    most = max(optional.values(), default=0)
    _refuse_past(limits.MAX_OPTIONAL_PARTS, most, "optional parts in one rule")


def check_schema(schema: Any) -> None:
    _check_names(schema)
    _check_parts(schema)


def check_depth(uses: Mapping[Any, Set[Any]]) -> None:
    """Check the nesting of a schema's parts, given the parts that each one uses."""
    depth = _deepest(uses, dict.fromkeys(uses, 1))
    _refuse_past(limits.MAX_SCHEMA_DEPTH, depth, "levels of references")


def _outline(grammar: str) -> Iterator[str]:
    """The grammar without schemas, comments and literals; a `?` stands for each optional part."""
    start = 0
    while found := _OPAQUE.search(grammar, start):
        yield grammar[start : found.start()]
        text, start = found[0], found.end()
        if text.startswith("%json"):
            try:
                schema, start = json.JSONDecoder().raw_decode(grammar, start)
            except (ValueError, RecursionError):
                return  # llguidance will say what is wrong with it.
            check_schema(schema)
        elif text == '""':
            yield "?"
        elif text.startswith("/") and not text.startswith("//"):
            yield "?" * len(_OPTIONAL_IN_REGEX.findall(text))
    yield grammar[start:]


def _check_names(root: Any) -> None:
    """`required`, `const` and `allOf` all add properties, so count every name in the schema."""
    names: set[str] = set()
    waiting = [root]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            for key, member in value.items():
                names.add(key)
                if key == "required" and isinstance(member, list):
                    names.update(name for name in member if isinstance(name, str))
                defines = key in _DEFINITIONS and value is root and isinstance(member, dict)
                waiting += member.values() if defines else [member]
    _refuse_past(limits.MAX_PROPERTIES, len(names), "different keys")


def _check_parts(root: Any) -> None:
    uses: dict[int, set[int]] = {}
    waiting = [root]
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in uses:
            continue
        keyed = schema.get("patternProperties")
        patterns = list(keyed) if isinstance(keyed, dict) else []
        _refuse_past(limits.MAX_KEY_PATTERNS, len(patterns), "patternProperties in one object")
        for pattern in (*patterns, str(schema.get("pattern"))):
            count = len(_OPTIONAL_IN_REGEX.findall(pattern))
            _refuse_past(limits.MAX_OPTIONAL_PARTS, count, "optional parts in one pattern")
        inside = children({key: schema[key] for key in schema if key not in _DEFINITIONS})
        if "$ref" in schema:
            inside.append(follow(schema["$ref"], root))
            if inside[-1] is None:
                raise UnenforceableError(
                    f"its reference {str(schema['$ref'])[:100]!r} is no path to a part of it"
                )
        uses[id(schema)] = {id(part) for part in inside if isinstance(part, dict)}
        waiting += inside
    check_depth(uses)


def _refuse_past(most: int, count: int, what: str) -> None:
    if count > most:
        raise UnenforceableError(f"it has more than the limit of {most:,} {what}")


def _nesting(body: str) -> int:
    steps = (1 if bracket in "([" else -1 for bracket in re.findall(r"[()\[\]]", body))
    return max(itertools.accumulate(steps, lambda depth, step: max(depth + step, 0), initial=0))


def _used_first(uses: Mapping[Any, Set[Any]]) -> Iterator[Any]:
    """The nodes that lead to no cycle, each after those that it uses."""
    sorter = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()
    while ready := sorter.get_ready():
        yield from ready
        sorter.done(*ready)


def _deepest(uses: Mapping[Any, Set[Any]], weights: dict[Any, int]) -> int:
    """An upper bound on the weight of the heaviest path that visits no node twice."""
    depths: dict[Any, int] = {}
    for node in _used_first(uses):
        depths[node] = weights[node] + max(map(depths.__getitem__, uses[node]), default=0)
    # What is left leads to a cycle, and one path might pass through all of it.
    return max(depths.values(), default=0) + sum(weights[node] for node in uses.keys() - depths)
