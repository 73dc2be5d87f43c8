"""What a prompt's images mean for its page hashes, its chunks and its rows in a step."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..limits import PAGE_SIZE
from ..types import ImageRules, PromptImage

if TYPE_CHECKING:
    from torch import Tensor


def page_keys(images: Sequence[PromptImage]) -> dict[int, bytes]:
    """What each page in which an image begins adds to its hash. Later pages inherit it."""
    keys: dict[int, bytes] = {}
    for image in images:
        page = image.spans[0].start // PAGE_SIZE
        keys[page] = keys.get(page, b"") + repr((image.key, image.spans)).encode()
    return keys


class VectorCopy(NamedTuple):
    """Some of an image's vectors, and the first row of the step that takes them."""

    row: int
    vectors: Tensor
    taken: slice


class ImageRows:
    """An `ImageBatch` as plain data. It starts as a step of text that follows no image."""

    def __init__(self, num_tokens: int) -> None:
        self.is_image = array("i", [0]) * num_tokens
        self.rope_offsets = self.is_image * 3
        self.ahead = self.is_image[:]
        self.copies: list[VectorCopy] = []

    def shift(self, row: int, count: int, offset: int) -> None:
        """Move the rotary positions of some rows of text."""
        self.rope_offsets[3 * row : 3 * (row + count)] = array("i", [offset]) * (3 * count)


class _Run(NamedTuple):
    """One span of an image."""

    span: range
    image: PromptImage
    first_vector: int
    offset_before: int
    """The rotary offset of the text before it."""
    offset_after: int


class RequestImages:
    """A request's images, with the vectors that it has so far. It keeps them for a preemption."""

    def __init__(self, images: Sequence[PromptImage], rules: ImageRules) -> None:
        self._images, self._is_two_way = images, rules.two_way != "none"
        self.page_keys = page_keys(images)
        self.vectors: dict[Hashable, Tensor] = {
            image.key: image.vectors for image in images if image.vectors is not None
        }
        self.can_rerun = all(one.inputs or one.vectors is not None for one in images)
        """False on a decode worker, which has only their rows in the KV cache."""
        self._runs: list[_Run] = []
        self.rope_offset = 0
        """Of all that follows the last image."""
        for image in images:
            first_vector, before = 0, self.rope_offset
            if image.grid is not None:  # An image takes as many positions as its longer side.
                self.rope_offset += max(image.grid) - image.num_rows
            for span in image.spans:
                self._runs.append(_Run(span, image, first_vector, before, self.rope_offset))
                first_vector += len(span)

    def missing(self, start: int) -> Iterator[PromptImage]:
        """The images whose vectors it lacks to run the prompt from `start` on."""
        for image in self._images:
            if image.spans[-1].stop > start and image.key not in self.vectors:
                yield image

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self.vectors.pop(key, None)

    def fit_chunk(self, start: int, end: int) -> int:
        """A row that sees later rows needs them in its own step, so a chunk stops short of them.

        A chunk may begin inside such a run: the cached rows before it have seen all of it.
        """
        return max(self._two_way_run(end).start, start)

    def shortest_chunk(self, start: int) -> int:
        """The fewest rows that a chunk from `start` can have."""
        return self._two_way_run(start + 1).stop - start

    def _two_way_run(self, cut: int) -> range:
        """The run that a cut before this position would part, or else an empty one there."""
        spans = (run.span for run in self._runs if self._is_two_way)
        return next((span for span in spans if span.start < cut < span.stop), range(cut, cut))

    def matters_to(self, chunk: range) -> bool:
        return any(
            run.span.start < chunk.stop and (chunk.start < run.span.stop or run.offset_after)
            for run in self._runs
        )

    def write_chunk(self, rows: ImageRows, first_row: int, chunk: range) -> None:
        to_row = first_row - chunk.start
        for span, image, first_vector, before, after in self._runs:
            if span.start >= chunk.stop:
                break
            start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
            if after != before:
                text = max(stop, chunk.start)
                rows.shift(text + to_row, chunk.stop - text, after)
            if start >= stop:
                continue
            own = slice(start + to_row, stop + to_row)
            taken = range(start - span.start, stop - span.start)
            rows.is_image[own] = array("i", [1]) * len(taken)
            vectors = slice(first_vector + taken.start, first_vector + taken.stop)
            rows.copies.append(VectorCopy(own.start, self.vectors[image.key], vectors))
            if self._is_two_way:
                rows.ahead[own] = array("i", reversed(range(len(taken))))
            if image.grid is not None:
                offsets = _grid_offsets(taken, image.grid[1], before)
                rows.rope_offsets[3 * own.start : 3 * own.stop] = array("i", offsets)


def _grid_offsets(placeholders: range, columns: int, before: int) -> Iterator[int]:
    """The three parts are the image's first position, plus nothing, its row and its column."""
    for index in placeholders:
        row, column = divmod(index, columns)
        first = before - index
        yield from (first, first + row, first + column)
