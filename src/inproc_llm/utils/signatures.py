"""Shows `**options` one by one in `help`, `?` and tab completion."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def lists_keywords(*tables: Any, defaults: object = None) -> Callable[[F], F]:
    """Put the keys and docstrings of some `TypedDict`s in place of a function's `**` parameter."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        parameters = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind is not parameter.VAR_KEYWORD
        }
        for table in tables:
            for name in table.__annotations__:
                default = getattr(defaults, name, None)
                keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
                parameters.setdefault(name, keyword)
        listed = signature.replace(parameters=list(parameters.values()))
        function.__signature__ = listed  # type: ignore[attr-defined]
        docs = (inspect.getdoc(part) or "" for part in (function, *tables))
        function.__doc__ = "\n\n".join(filter(None, docs))
        return function

    return decorate
