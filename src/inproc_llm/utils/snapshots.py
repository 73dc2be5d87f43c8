"""Copies of what users pass, so that changing it later does not change a request."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
from array import array
from collections import deque
from collections.abc import Iterable, Mapping, MappingView
from typing import Any, TypeAlias

from .pillow import ImageCopy, is_pillow_image

Copies: TypeAlias = dict[int, tuple[Any, Any]]
"""By an object's id: the object, and its copy."""

_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})
# Anything deeper is left as it is, for the checks that refuse such nesting.
_MAX_DEPTH = 150


def is_table(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "dtypes")


def capture(value: Any, most: int | None, images: Copies | None = None) -> Any:
    """A snapshot of a whole argument. An array, a generator or another iterable becomes a list.

    It refuses nothing. An iterable of more than `most` items may be endless, so it stays an
    iterator, for a later check to refuse.
    """
    if (
        not isinstance(value, Iterable)
        or isinstance(value, str | bytes | range | list | tuple | set | frozenset | Mapping)
        or callable(value)  # An Enum class and `list[int]` are iterable too.
        or hasattr(value, "model_dump")
        or is_table(value)
    ):
        return snapshot(value, images)
    if hasattr(value, "tolist"):
        return snapshot(value.tolist(), images)
    if isinstance(value, MappingView):
        return snapshot(list(value))
    rest = iter(value)
    # Each item is copied before the next is made, since a generator may reuse one object.
    taken = list(map(snapshot, itertools.islice(rest, None if most is None else most + 1)))
    return taken if most is None or len(taken) <= most else itertools.chain(taken, rest)


def snapshot(value: Any, images: Copies | None = None) -> Any:
    """A deep copy of the data in `value`. Functions, classes and unknown objects are shared.

    Snapshots that are taken together can share `images`, and then copy each Pillow image once.
    """
    return _copy(value, {}, {} if images is None else images, 0)


def _copy(item: Any, copies: Copies, images: Copies, depth: int) -> Any:
    if type(item) in _IMMUTABLE or callable(item) or depth > _MAX_DEPTH:
        return item
    if type(item) is dict and len(item) < 8 and _IMMUTABLE.issuperset(map(type, item.values())):
        return item.copy()  # Most messages are like this, and a batch may have millions.
    if id(item) not in copies:
        # A value that holds itself meets this entry. Keeping the original reserves its id.
        copies[id(item)] = item, item
        copies[id(item)] = item, _rebuilt(item, copies, images, depth + 1)
    return copies[id(item)][1]


def _rebuilt(item: Any, copies: Copies, images: Copies, depth: int) -> Any:
    if isinstance(item, (list, tuple, deque)):
        is_flat = _IMMUTABLE.issuperset(map(type, item))
        members = item if is_flat else [_copy(member, copies, images, depth) for member in item]
        return tuple(members) if isinstance(item, tuple) else list(members)
    if isinstance(item, Mapping):
        return {key: _copy(member, copies, images, depth) for key, member in item.items()}
    if hasattr(item, "model_copy"):
        # Only what was copied is updated, since Pydantic counts each update as a field that is set.
        fields = {name: value for name, value in item if type(value) not in _IMMUTABLE}
        return item.model_copy(update=_copy(fields, copies, images, depth))
    if dataclasses.is_dataclass(item):
        clone = copy.copy(item)
        for name in (field.name for field in dataclasses.fields(item)):
            object.__setattr__(clone, name, _copy(getattr(item, name), copies, images, depth))
        return clone
    if hasattr(item, "requires_grad"):  # A shallow copy of a tensor would share its memory.
        return item.detach().clone()
    if is_pillow_image(item):
        if id(item) not in images:
            # One that cannot be read stays as it is, for the check that refuses it.
            with contextlib.suppress(Exception):
                images[id(item)] = item, ImageCopy(item)
        return images.get(id(item), (item, item))[1]
    if isinstance(item, memoryview) and item.format == "B":  # As a file that was uploaded.
        return item.tobytes()
    if isinstance(item, set | bytearray | array) or hasattr(item, "__array__"):
        return copy.copy(item)
    return item
