"""Fields of frozen dataclasses whose values are built when they are first read."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, TypeVar, cast

T = TypeVar("T")


class _Deferred:
    __slots__ = ("build",)

    def __init__(self, build: Callable[[], Any]) -> None:
        self.build = build


def deferred(build: Callable[[], T]) -> T:
    """A value for a field that `defers` names. Nobody who reads the field can tell."""
    return cast(T, _Deferred(build))


def defers(name: str) -> Callable[[type[T]], type[T]]:
    """Lets a field of a dataclass with slots hold a `deferred` value.

    Comparing, pickling and printing all read the field, so they see the real value.
    """

    def decorate(cls: type[T]) -> type[T]:
        slot = vars(cls)[name]

        def read(self: T) -> Any:
            value = slot.__get__(self)
            if type(value) is _Deferred:
                value = value.build()
                slot.__set__(self, value)
            return value

        setattr(cls, name, property(read, slot.__set__))
        return cls

    return decorate


def build_many(cls: type[T], count: int, *columns: Iterable[Any]) -> list[T]:
    """Instances of a dataclass with slots, from a column of values for each field.

    It sets the slots directly, which is several times quicker than a frozen class's `__init__`.
    """
    objects = list(map(object.__new__, repeat(cls, count)))
    for name, column in zip(vars(cls)["__slots__"], columns, strict=True):
        field = vars(cls)[name]
        setter = getattr(field, "fset", None) or field.__set__  # `defers` has wrapped some.
        deque(map(setter, objects, column), maxlen=0)
    return objects
