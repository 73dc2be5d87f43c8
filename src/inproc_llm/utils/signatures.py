"""Decorators for public calls, which keep them readable to `help`, `?` and tab completion."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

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


def prepares_arguments(method: F, prepare: Callable[[str, Any], Any]) -> F:
    """Pass each argument through `prepare(name, value)` as soon as `method` is called.

    An `async def` runs nothing until it is awaited, so the wrapper is a plain function.
    """
    names = list(inspect.signature(method).parameters)[1:]

    @functools.wraps(method)
    def wrapper(self: Any, /, *args: Any, **keywords: Any) -> Any:
        prepared = [*map(prepare, names, args), *args[len(names) :]]
        named = {key: prepare(key, value) for key, value in keywords.items()}
        try:
            return method(self, *prepared, **named)
        except TypeError as error:
            # With no deeper frame, the arguments did not fit, as with another library's call.
            if error.__traceback__ and error.__traceback__.tb_next is None:
                error.add_note(f"Give `{names[0]}` first, and each option as a keyword of its own.")
            raise

    # Frameworks and mocks ask `iscoroutinefunction` whether they should await a call.
    if inspect.iscoroutinefunction(method):
        if sys.version_info >= (3, 12):
            inspect.markcoroutinefunction(wrapper)
        else:  # This version goes by the flag alone, which does not change how the function runs.
            function = cast("FunctionType", wrapper)
            code = function.__code__
            function.__code__ = code.replace(co_flags=code.co_flags | inspect.CO_COROUTINE)
    return cast("F", wrapper)
