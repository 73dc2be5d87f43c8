"""Reads and checks a request's images, and keeps of each only its file and a few facts."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from ...errors import InvalidRequestError
from ...utils.pillow import ImageCopy
from .files import read_file
from .parts import ImagePart
from .sight import Layout, Sight

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")

# Facts are a few kilobytes, and a PNG may be many megabytes.
_REMEMBERED_FACTS = 1024
_REMEMBERED_PNGS = 4
# Many threads may wait for servers, but one that decodes may hold hundreds of megabytes.
_MOST_DECODING = 4


class _Facts(NamedTuple):
    digest: bytes
    size: tuple[int, int]
    thumbnail: bytes


@dataclass(frozen=True, eq=False)
class Picture:
    """An image that has been read, and is known to decode."""

    digest: bytes
    """Of the pixels that `decode` gives."""
    layout: Layout = field(repr=False)
    thumbnail: bytes = field(repr=False)
    """A small JPEG file."""
    file: bytes = field(repr=False)
    is_low_detail: bool

    def decode(self) -> Image:
        from . import pixels

        return pixels.at_detail(pixels.decode(self.file), self.is_low_detail)


class _Recent(Generic[T]):
    """The values of the latest keys. Threads that ask for one together wait for one build."""

    def __init__(self, count: int) -> None:
        self._entry: Callable[[Hashable], tuple[threading.Lock, list[T]]]
        self._entry = functools.lru_cache(count)(lambda key: (threading.Lock(), []))

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        lock, built = self._entry(key)
        with lock:
            if not built:
                built.append(build())
            return built[0]


class ImageReader:
    """Turns image parts into `Picture`s for one model. Any thread may use it, but no event loop."""

    def __init__(self, sight: Sight, *, fetch: bool) -> None:
        self.sight = sight
        self._fetch = fetch
        self._facts = _Recent[_Facts](_REMEMBERED_FACTS)
        self._pngs = _Recent[bytes](_REMEMBERED_PNGS)
        self._decoding = threading.Semaphore(_MOST_DECODING)

    def read(self, parts: Sequence[ImagePart]) -> list[Picture]:
        if not all(map(importlib.util.find_spec, ("PIL", "httpx") if self._fetch else ("PIL",))):
            raise InvalidRequestError("Images need an extra: pip install 'inproc-llm[images]'.")
        pictures = []
        for part in parts:
            try:
                pictures.append(self._picture(part))
            except ValueError as error:  # The image processor's too, as for a very thin image.
                raise InvalidRequestError(f"The image in {part.name}: {error}") from None
        return pictures

    def _picture(self, part: ImagePart) -> Picture:
        source = part.source
        if not isinstance(source, ImageCopy):
            source = read_file(source, is_base64=part.is_base64, fetch=self._fetch)
        with self._decoding:
            file, facts = self._examine(source, part.is_low_detail)
        layout = self.sight.layout(*facts.size)
        return Picture(facts.digest, layout, facts.thumbnail, file, part.is_low_detail)

    def _examine(self, source: ImageCopy | bytes, is_low_detail: bool) -> tuple[bytes, _Facts]:
        from . import pixels

        file, decoded = self._file(source) if isinstance(source, ImageCopy) else (source, None)

        def facts() -> _Facts:
            whole = pixels.decode(file) if decoded is None else decoded
            image = pixels.at_detail(whole, is_low_detail)
            return _Facts(pixels.digest(image), image.size, pixels.thumbnail(image))

        return file, self._facts.get((hashlib.sha256(file).digest(), is_low_detail), facts)

    def _file(self, source: ImageCopy) -> tuple[bytes, Image | None]:
        """A Pillow image's file, and its pixels if they are at hand."""
        from . import pixels

        if isinstance(content := source.content, bytes):
            return content, None
        # The rows of a batch may share the copy, each on a thread of its own.
        image = pixels.to_rgb(content.copy())
        # The call's arguments hold the copy until its end, so this is what frees the pixels.
        source.content = self._pngs.get(pixels.digest(image), lambda: pixels.to_png(image))
        return source.content, image
