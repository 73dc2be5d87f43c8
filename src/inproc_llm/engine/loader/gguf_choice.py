"""Which of the GGUF files in a folder or on the hub are the model that was asked for."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable
from pathlib import PurePath
from typing import Any

from ...errors import InvalidRequestError, ModelLoadError
from ...utils import checks

_PART = re.compile(r"(?i)-\d{5}-of-(\d{5})(?=\.gguf$)")
# Parts for images, macOS's notes on files, and the quantiser's importance matrices. A model that
# was quantised with one may have "imatrix" in its name too, but beside its type.
_NOT_A_MODEL = re.compile(r"(?i)mmproj|^\._|^(?!.*(q\d|f16|f32)).*imatrix")


def split_choice(model: str | os.PathLike[str], gguf_file: Any) -> tuple[str, str | None]:
    """The hub id, folder or file, and what names one of its files: `gguf_file`, or a `:tag`."""
    name = os.fspath(model)
    base, _, tag = name.rpartition(":")
    # A drive letter and a URL have colons too.
    has_tag = len(base) > 1 and tag[:1].isalnum() and not os.path.exists(os.path.expanduser(name))
    if gguf_file is None:
        return (base, tag) if has_tag else (name, None)
    if not isinstance(gguf_file, str | os.PathLike) or not os.fspath(gguf_file):
        raise checks.invalid("gguf_file", "the name of a GGUF file", gguf_file)
    if has_tag or os.path.isfile(os.path.expanduser(name)):
        raise InvalidRequestError(
            f"gguf_file is for a folder or a hub id, and {name} names one file already."
        )
    return name, PurePath(gguf_file).as_posix()


def holds_only_gguf(names: Collection[str]) -> bool:
    others = (".safetensors", "adapter_config.json")
    return bool(_models(names)) and not any(name.endswith(others) for name in names)


def choose(names: Collection[str], wanted: str | None, place: str, note: str = "") -> list[str]:
    """The parts of the one model that `wanted` fits: by its file's name, or its type in that."""
    if wanted in names and str(wanted).lower().endswith(".gguf"):
        return parts_of(str(wanted))
    models = found = _models(names)
    if wanted is not None:
        # Q4_K must not find Q4_K_M, nor F16 BF16.
        word = re.compile(rf"(?i)(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])")
        found = list(filter(word.search, models))
    if len(found) == 1:
        return parts_of(found[0])
    if not models:
        raise ModelLoadError(f"{place} has no GGUF file, so {wanted!r} names none.{note}")
    fault = "several GGUF files" if found else "no GGUF file"
    listed = "".join(f"\n  {name}" for name in found or models)
    raise ModelLoadError(
        f"{place} has {fault}{f' for {wanted!r}' if wanted else ''}.{note} Name one with "
        f"`gguf_file=`, or by its type, as in '{place}:Q4_K_M':{listed}"
    )


def parts_of(name: str) -> list[str]:
    """The names of all parts of a split file, given any one of them."""
    count = int(part[1]) if (part := _PART.search(name)) else 0
    return [_PART.sub(f"-{n + 1:05}-of-{count:05}", name) for n in range(count)] or [name]


def _models(names: Iterable[str]) -> list[str]:
    files = [name for name in names if name.lower().endswith(".gguf")]
    models = [name for name in files if not _NOT_A_MODEL.search(PurePath(name).name)]
    # Qwen publishes some models both whole and in parts.
    wholes = {name: _PART.sub("", name) for name in models}
    return sorted({one if one in wholes else parts_of(name)[0] for name, one in wholes.items()})
