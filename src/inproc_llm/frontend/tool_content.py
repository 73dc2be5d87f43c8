"""What a tool returned, as a message's content. A model that sees is shown the images in it."""

from __future__ import annotations

import os
from typing import Any

from ..chat.formats.tool_results import result_text
from ..chat.images.files import is_data_url, read_file
from ..chat.images.parts import is_image_part, read_part
from ..chat.messages import is_parts
from ..errors import InvalidRequestError
from ..utils.pillow import is_pillow_image
from ..utils.snapshots import snapshot


def to_content(result: Any, *, sees_images: bool) -> str | list[Any]:
    """Images are copied at once: the next call may draw on them, or write their files again."""
    if not sees_images:
        return result_text(result)
    if is_parts(result) and _holds_images(parts := snapshot(result)):
        return list(map(_kept, parts))
    images: list[Any] = []
    text = result_text(result, images)
    if not images:
        return text
    texts = [] if is_pillow_image(result) else [{"type": "text", "text": encodable(text)}]
    return [*texts, *({"type": "image", "image": snapshot(image)} for image in images)]


def encodable(text: str) -> str:
    """File names and the like can hold lone surrogates, which no tokenizer takes."""
    return text.encode(errors="backslashreplace").decode()


def _holds_images(parts: list[Any]) -> bool:
    """Otherwise they are data, such as a search's hits of the type "image" with their URLs."""
    try:
        images = [read_part("", part) for part in parts if is_image_part(part)]
    except InvalidRequestError:
        return False
    return bool(images) and all(
        not isinstance(image.source, str) or image.is_base64 or is_data_url(image.source)
        for image in images
    )


def _kept(part: dict[str, Any]) -> dict[str, Any]:
    if not is_image_part(part):
        return {key: encodable(v) if isinstance(v, str) else v for key, v in part.items()}
    image = read_part("", part)
    if not isinstance(image.source, os.PathLike):
        return part
    return image.holding(read_file(image.source, is_base64=False, fetch=False))
