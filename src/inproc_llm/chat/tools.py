"""The tools of a request, and what `tool_choice` lets the model do with them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidRequestError, unknown_name
from ..utils import checks
from . import limits
from .functions import Declarations
from .schemas import Schema, with_json_types_throughout

NAME_CHARACTER = r"[\w./-]"
_SHAPE = "a Python function or {'type': 'function', 'function': {'name': ..., 'parameters': ...}}"


@dataclass(frozen=True)
class ToolOffer:
    """The tools of one request, after `tool_choice` is applied.

    `shown` goes into the prompt, and `callable` maps each function that may be called to its
    schema.
    """

    shown: list[dict[str, Any]] = field(default_factory=list)
    callable: dict[str, Schema] = field(default_factory=dict)
    forced: bool = False
    parallel: bool = True


def read_tools(given: Mapping[str, Any], declarations: Declarations) -> ToolOffer:
    listed = checks.items("tools", given.get("tools", ()), limits.MAX_TOOLS)
    declared = {n: declarations.of(tool) for n, tool in enumerate(listed) if callable(tool)}
    specs = [declared[n].tool if n in declared else tool for n, tool in enumerate(listed)]
    copies = limits.plain_copy("tools", specs, limits.MAX_CONSTRAINT_CHARACTERS)
    functions = [_function(f"tools[{place}]", tool) for place, tool in enumerate(copies)]
    schemas = {function["name"]: function["parameters"] for function in functions}
    if len(schemas) < len(functions):
        names = [function["name"] for function in functions]
        twice = next(name for name in names if names.count(name) > 1)
        raise InvalidRequestError(f"Two tools are named {twice!r}. Give each its own name.")
    schemas |= {each.tool["name"]: each.exact_schema for each in declared.values()}
    shown = [{"type": "function", "function": function} for function in functions]
    parallel = checks.flag("parallel_tool_calls", given.get("parallel_tool_calls", True))

    choice = given.get("tool_choice", "auto")
    choice = {"name": declarations.of(choice).tool["name"]} if callable(choice) else choice
    choice = limits.plain_copy("tool_choice", choice, limits.MAX_CONSTRAINT_CHARACTERS)
    if choice == "none":
        return ToolOffer()
    if choice == "auto":
        return ToolOffer(shown, schemas, parallel=parallel)
    if not schemas:
        raise InvalidRequestError(f"tool_choice={choice!r} needs tools, and none were given.")
    if choice == "required":
        return ToolOffer(shown, schemas, forced=True, parallel=parallel)
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        names, forced = _allowed(choice, schemas)
        return ToolOffer(shown, {name: schemas[name] for name in names}, forced, parallel)
    name = _chosen_name(choice)
    if name not in schemas:
        keywords = ["auto", "none", "required"] if isinstance(choice, str) else []
        raise unknown_name("tool_choice", name, [*keywords, *schemas])
    return ToolOffer(shown, {name: schemas[name]}, forced=True, parallel=False)


def later_choice(choice: Any) -> dict[str, Any] | None:
    """The `tool_choice` for a tool loop's later replies: the same tools, but none is forced."""
    if not callable(choice):
        choice = limits.plain_copy("tool_choice", choice, limits.MAX_CONSTRAINT_CHARACTERS)
    if not isinstance(choice, dict) or choice.get("type") != "allowed_tools":
        return None
    return {**choice.get("allowed_tools", choice), "type": "allowed_tools", "mode": "auto"}


def _allowed(choice: dict[str, Any], schemas: Mapping[str, Schema]) -> tuple[list[str], bool]:
    """The functions that may be called, and whether one must be. All stay in the prompt."""
    # OpenAI's Chat Completions nest these two keys, and its Responses do not.
    allowed = choice.get("allowed_tools", choice)
    if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
        raise checks.invalid("allowed_tools", "{'mode': ..., 'tools': [...]}", allowed)
    if (mode := allowed.get("mode", "auto")) not in ("auto", "required"):
        raise checks.invalid("The mode of allowed_tools", "'auto' or 'required'", mode)
    names = list(map(_chosen_name, allowed["tools"]))
    for name in names:
        if name not in schemas:
            raise unknown_name("tool in allowed_tools", name, schemas)
    if mode == "required" and not names:
        raise InvalidRequestError("allowed_tools requires a call, but lists no tool.")
    return names, mode == "required"


def _function(where: str, tool: Any) -> dict[str, Any]:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise checks.invalid(where, _SHAPE, tool)
    function = tool.get("function", {key: tool[key] for key in tool if key != "type"})
    if not isinstance(function, dict) or "name" not in function:
        raise checks.invalid(where, _SHAPE, tool)
    function = {key: value for key, value in function.items() if value is not None}
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(NAME_CHARACTER + "{1,128}", name):
        raise checks.invalid(f"The name of {where}", "1 to 128 letters, digits or _ . / -", name)
    for other in ("input_schema", "inputSchema"):
        if other in function:
            raise InvalidRequestError(f"{where} has {other!r}: call it 'parameters'.")
    if not isinstance(function.setdefault("description", ""), str):
        raise checks.invalid(f"The description of {where}", "a string", function["description"])
    given = function.get("parameters") or {"type": "object", "properties": {}}
    parameters = function["parameters"] = with_json_types_throughout(given)
    if (
        not isinstance(parameters, dict)
        or parameters.get("type", "object") not in ("object", ["object"], ["object", "null"])
        or not isinstance(parameters.get("properties") or {}, dict)
    ):
        raise checks.invalid(f"The parameters of {where}", "a JSON schema of an object", parameters)
    return function


def _chosen_name(choice: Any) -> str:
    function = choice.get("function", choice) if isinstance(choice, dict) else {"name": choice}
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str):
        wanted = "'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}"
        raise checks.invalid("tool_choice", wanted, choice)
    return name
