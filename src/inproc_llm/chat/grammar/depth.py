"""Refusing grammars that would overflow llguidance's stack, which would end the process.

It limits nesting itself, but follows chains of rules and of `$ref`s by unbounded recursion.
"""

from __future__ import annotations

import contextlib
import graphlib
import itertools
import json
import re
from typing import Any

from .. import bounds
from ..schemas import children, follow
from .lark import UnenforceableError

_EMBEDDED_JSON = re.compile(r"%json\s*")
_LITERAL = r'"(?:[^"\\\n]|\\.)*"|/(?:[^/\\\n]|\\.)+/'
_RULE = re.compile(r"^[ \t]*[?!]?([\w-]+)(?:\.\d+|\[[^\n]*?\])*[ \t]*:", re.M)


def check_depth(grammar: str) -> None:
    """Check a Lark or GBNF grammar, and the JSON schemas inside it."""
    pieces, start = [], 0
    while found := _EMBEDDED_JSON.search(grammar, start):
        pieces.append(grammar[start : found.start()])
        start = found.end()
        try:
            schema, start = json.JSONDecoder().raw_decode(grammar, start)
        except (ValueError, RecursionError):
            continue  # llguidance will say what is wrong with it.
        _check_schema(schema)
    _, *parts = _RULE.split(re.sub(_LITERAL, "", "".join([*pieces, grammar[start:]])))
    bodies: dict[str, str] = {}
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        bodies[name] = bodies.get(name, "") + body
    uses = {name: bodies.keys() & re.findall(r"[\w-]+", body) for name, body in bodies.items()}
    weights = {name: 1 + _nesting(body) for name, body in bodies.items()}
    if _deepest(uses, weights) > bounds.MAX_RULE_DEPTH:
        raise UnenforceableError(
            f"its rules refer to one another beyond the limit of {bounds.MAX_RULE_DEPTH:,} levels"
        )


def _check_schema(root: Any) -> None:
    uses: dict[int, set[int]] = {}
    waiting = [root]
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict) or id(schema) in uses:
            continue
        listed = schema.get("properties")
        if isinstance(listed, dict) and len(listed) > bounds.MAX_PROPERTIES:
            raise UnenforceableError(
                f"an object has more than the limit of {bounds.MAX_PROPERTIES:,} properties"
            )
        inside = children(
            {key: schema[key] for key in schema if key not in ("$defs", "definitions")}
        )
        if "$ref" in schema:
            inside.append(follow(schema["$ref"], root))
            if inside[-1] is None:
                raise UnenforceableError(
                    f"its reference {str(schema['$ref'])[:100]!r} is no path to a part of it"
                )
        uses[id(schema)] = {id(part) for part in inside if isinstance(part, dict)}
        waiting += inside
    if _deepest(uses, dict.fromkeys(uses, 1)) > bounds.MAX_SCHEMA_DEPTH:
        raise UnenforceableError(
            f"its references lead beyond the limit of {bounds.MAX_SCHEMA_DEPTH:,} levels"
        )


def _nesting(body: str) -> int:
    steps = (1 if bracket in "([" else -1 for bracket in re.findall(r"[()\[\]]", body))
    return max(itertools.accumulate(steps, lambda depth, step: max(depth + step, 0), initial=0))


def _deepest(uses: dict[Any, set[Any]], weights: dict[Any, int]) -> int:
    """At least the weight of the heaviest path that visits no node twice."""
    sorter = graphlib.TopologicalSorter(uses)
    with contextlib.suppress(graphlib.CycleError):
        sorter.prepare()
    depths: dict[Any, int] = {}
    while ready := sorter.get_ready():
        for node in ready:
            depths[node] = weights[node] + max(map(depths.__getitem__, uses[node]), default=0)
        sorter.done(*ready)
    # What is left leads to a cycle, and one path might pass through all of it.
    return max(depths.values(), default=0) + sum(weights[node] for node in uses.keys() - depths)
