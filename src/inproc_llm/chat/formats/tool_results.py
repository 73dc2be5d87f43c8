"""A tool's result as the text that the model reads. A table keeps its labels and every row."""

from __future__ import annotations

import json
from collections.abc import ItemsView, KeysView, ValuesView
from typing import Any

from ...utils.pillow import is_pillow_image


def result_text(result: Any, images: list[Any] | None = None) -> str:
    """A string as it is, and anything else as JSON. Pillow images in it move to `images`."""
    import pydantic_core

    def fallback(value: Any) -> Any:
        if images is None or not is_pillow_image(value):
            return _plain(value)
        images.append(value)
        return f"image {len(images)}"

    if isinstance(result, str):
        return result
    return pydantic_core.to_json(_writable(result), fallback=fallback).decode()


def with_labels(value: Any) -> Any:
    """A Series or a DataFrame in JSON's types, with its labels. Anything else stays as it is."""
    return json.loads(result_text(value)) if hasattr(value, "iloc") else value


def _writable(value: Any) -> Any:
    """A copy without the values that Pydantic takes for its own types, and then fails on."""
    if isinstance(value, dict):
        return {key: _writable(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_writable, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if type(value).__name__ in ("NAType", "NaTType") else value


def _plain(value: Any) -> Any:
    """A value that JSON lacks, in types that it has."""
    if hasattr(value, "iloc"):
        return _writable(_from_pandas(value))
    if isinstance(value, ItemsView | KeysView | ValuesView):
        return _writable(list(value))
    if getattr(getattr(value, "dtype", None), "kind", None) == "M" and hasattr(value, "tobytes"):
        # NumPy would list times in nanoseconds as integers.
        value = value.astype("datetime64[us]") if "ns" in value.dtype.name else value
    # These are the names in Polars, Arrow, NumPy and torch.
    for method in ("to_dicts", "to_pylist", "tolist", "to_list"):
        if hasattr(value, method):
            return _writable(getattr(value, method)())
    return str(value)


def _from_pandas(table: Any) -> Any:
    cells = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    labels, names = table.index.tolist(), list(table.index.names)
    numbered = names == [None] and labels == list(range(len(labels)))
    if table.ndim == 1:
        return cells if numbered else _labelled(labels, cells)
    columns = table.columns.tolist()
    if numbered:
        return [_labelled(columns, row) for row in cells]
    heads = ["index" if name is None else name for name in names]
    keys = labels if len(names) > 1 else [(label,) for label in labels]
    return [
        _labelled([*heads, *columns], [*key, *row]) for key, row in zip(keys, cells, strict=True)
    ]


def _labelled(labels: list[Any], values: list[Any]) -> Any:
    """A dict, or pairs where a label comes twice and a dict would lose a value."""
    pairs = list(zip(map(str, labels), values, strict=True))
    return found if len(found := dict(pairs)) == len(pairs) else pairs
