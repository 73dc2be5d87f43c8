"""The order of a start: torch first, and then the other imports beside what needs no GIL."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ..settings import Settings
from ..utils.collector import collector_paused

if TYPE_CHECKING:
    from .runtime import Runtime


def start(model: Any, settings: Settings) -> Runtime:
    """Import what a model needs, which takes seconds, and load it."""
    try:
        with contextlib.ExitStack() as stack:
            with collector_paused():
                from ..engine.loader.head_start import HeadStart

                head_start = stack.enter_context(contextlib.closing(HeadStart()))
                head_start.begin(model, settings)
                from .runtime import Runtime
            return Runtime.load(model, settings, head_start)
    finally:
        # Importing torch leaves this frame in a reference cycle, which would keep the model alive.
        del model
