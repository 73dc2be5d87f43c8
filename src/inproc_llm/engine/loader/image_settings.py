"""Where the settings of a model's image processor are. They are read for the first image."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import ModelLoadError
from .checkpoint import stamp_of
from .files import ModelFiles

ReadSettings = Callable[[], Mapping[str, Any]]

_WHOLE, _OWN = "processor_config.json", "preprocessor_config.json"


def of_processor(given: Any) -> ReadSettings | None:
    """Those of `tokenizer=`, if that is a processor."""
    if (image_processor := getattr(given, "image_processor", None)) is None:
        return None
    settings = json.loads(image_processor.to_json_string())
    return lambda: settings


def in_folder(files: ModelFiles) -> ReadSettings | None:
    """None if the folder has neither of the files that may hold them."""
    folder = files.folder.absolute()
    stamps = {folder / name: stamp_of(folder / name) for name in (_WHOLE, _OWN)}
    name = files.name

    def read() -> Mapping[str, Any]:
        for path, stamp in stamps.items():
            if stamp_of(path) != stamp:
                raise ModelLoadError(
                    f"{path} has changed or gone since {name} was loaded, and its image processor "
                    "is read from there for the first image. Load the model again."
                )
        return _read(ModelFiles(folder, None, None, finds_gguf=False))

    return read if any(stamps.values()) else None


def by_name(name: str | None, revision: str | None, token: Any) -> ReadSettings | None:
    """Those of a model in memory, from where it was loaded. None if it has no name."""
    if not name:
        return None

    def read() -> Mapping[str, Any]:
        try:
            return _read(ModelFiles(name, revision, token, finds_gguf=False))
        except ModelLoadError as error:
            raise ModelLoadError(
                f"Cannot find the image processor of {name}: {error} Pass the model's processor "
                "as `tokenizer=`."
            ) from error

    return read


def _read(files: ModelFiles) -> Mapping[str, Any]:
    settings = files.read_json(_WHOLE).get("image_processor") or files.read_json(_OWN)
    if not settings or not isinstance(settings, dict):
        raise ModelLoadError(f"{files.name} has no {_OWN}, which says how images are prepared.")
    return settings
