"""What the text layer needs to know of a model that sees images."""

from __future__ import annotations

from typing import Protocol


class Layout(Protocol):
    """How one image is written in a prompt."""

    @property
    def text(self) -> str:
        """What replaces the marker, placeholders and all."""

    @property
    def num_rows(self) -> int:
        """How many placeholders that has."""

    @property
    def grid(self) -> tuple[int, int] | None: ...


class Rules(Protocol):
    @property
    def token_id(self) -> int:
        """The placeholder."""


class Sight(Protocol):
    """The part of the engine's `Vision` that shapes a prompt."""

    @property
    def rules(self) -> Rules: ...

    @property
    def marker(self) -> str:
        """What a chat template writes for an image part."""

    def layout(self, width: int, height: int) -> Layout: ...
