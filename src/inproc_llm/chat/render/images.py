"""A conversation's images: through the template, and to their places among the prompt's ids."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...errors import InvalidRequestError
from ...results import Message
from ..images import marks
from ..images.reader import Picture
from ..images.sight import Sight
from ..prompt import PlacedImage
from ..tokenizer.encoder import sealed
from .template import Template

_MOVED = "[The image follows.]"


class Rendered(NamedTuple):
    """A prompt's ids, those that truncation keeps, and the images among the latter."""

    ids: list[int]
    kept_ids: list[int]
    images: tuple[PlacedImage, ...]


def with_parts(
    messages: list[Message], template: Template, marker: str
) -> tuple[list[Message], list[int]]:
    """The messages with lists of parts again, and the numbers of their images, in order."""
    if template.image_text("tool", marker) is None:
        messages = _results_images_apart(messages)
    shaped, numbers = [], []
    for given in messages:
        message = dict(given)
        role, content = message["role"], message["content"]
        was_list = message.pop("has_parts", False) or marks.has_marks(content)
        if marks.has_image(content) and template.image_text(role, marker) is None:
            advice = "Use one that does." if role == "user" else "Move it to a user message."
            raise InvalidRequestError(
                f"This chat template has no place for an image in a message of the role {role!r}. "
                + advice
            )
        if marks.has_image(content) or (was_list and template.shows_parts(role)):
            message["content"] = parts = marks.to_parts(content)
            numbers += [part.pop("image") for part in parts if part["type"] == "image"]
            # Templates put nothing between two texts, which could then spell a control token.
            for part in [part for part in parts if part["type"] == "text"][:-1]:
                part["text"] = sealed(part["text"])
        else:
            message["content"] = marks.as_lines(content)
        shaped.append(message)
    return shaped, numbers


def _results_images_apart(messages: list[Message]) -> list[Message]:
    """The images of each round of results, moved to a user's turn after it."""
    moved: list[Message] = []
    for is_result, turns in itertools.groupby(messages, lambda one: one["role"] == "tool"):
        taken: list[str] = []
        for message in turns:
            if is_result:
                text, images = marks.take_images(message["content"], _MOVED)
                message = {**message, "content": text}
                taken += images
            moved.append(message)
        if taken:
            moved.append({"role": "user", "content": marks.joined(taken)})
    return moved


def mark_places(text: str, marker: str, numbers: Sequence[int]) -> str:
    """What the template rendered, with each marker tied to its image."""
    pieces = text.split(marker)
    if len(pieces) != len(numbers) + 1:
        raise _misplaced(len(pieces) - 1, len(numbers))
    return _interleaved(pieces, list(map(marks.placed_mark, numbers)))


def expand(text: str, pictures: Sequence[Picture]) -> tuple[str, list[Picture]]:
    """The prompt with its placeholders, and the pictures in its order."""
    pieces, numbers = marks.split_placed(text)
    if sorted(numbers) != list(range(len(pictures))):
        raise _misplaced(len(numbers), len(pictures))
    ordered = [pictures[number] for number in numbers]
    return _interleaved(pieces, [picture.layout.text for picture in ordered]), ordered


def place(
    ids: list[int],
    pictures: Sequence[Picture],
    sight: Sight,
    kept_tokens: int | None,
    ids_of: Callable[[Picture], list[int]],
) -> Rendered:
    """Find the images. Truncation that would cut one drops all of it, and so keeps fewer ids.

    `ids_of` gives an image's own tokens: its placeholders, and those that frame them.
    """
    placeholder = sight.rules.token_id
    rows = [index for index, token in enumerate(ids) if token == placeholder]
    wanted = sum(picture.layout.num_rows for picture in pictures)
    if len(rows) > wanted or (len(rows) < wanted and kept_tokens is None):
        raise InvalidRequestError(
            f"The prompt has {len(rows):,} placeholders, but its images need {wanted:,}. The "
            "tokenizer or the chat template is not this model's."
        )
    start = max(len(ids) - (kept_tokens or len(ids)), 0)
    kept: list[tuple[Picture, list[int]]] = []
    # The beginning of a huge prompt was never tokenized, so the count goes from the end.
    for picture in reversed(pictures):
        count = picture.layout.num_rows
        own, rows = rows[-count:], rows[:-count]
        if own and start:
            framed = ids_of(picture)
            if len(own) < count or own[0] - framed.index(placeholder) < start:
                start = max(start, own[-1] + 1 + framed[::-1].index(placeholder))
                break
        if own:
            kept.append((picture, own))
    placed = (PlacedImage(picture, _runs(own, start)) for picture, own in reversed(kept))
    return Rendered(ids, ids[start:], tuple(placed))


def _runs(rows: list[int], start: int) -> tuple[range, ...]:
    groups = itertools.groupby(enumerate(rows), lambda pair: pair[1] - pair[0])
    runs = ([row - start for _, row in group] for _, group in groups)
    return tuple(range(run[0], run[-1] + 1) for run in runs)


def _interleaved(pieces: list[str], between: list[str]) -> str:
    return "".join(itertools.chain(*zip(pieces, [*between, ""], strict=True)))


def _misplaced(shown: int, count: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"The chat template shows {shown} images where the messages have {count}. Put each image "
        "in a user message."
    )
