"""Keeps Python's cycle collector out of work that makes many objects and no garbage."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 50_000


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Each full collection walks every object of torch, and a start would set off several.

    The pause holds for the whole process, so it is for short work that never waits for a network.
    """
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        # What an import leaves lives for good. This moves it to the oldest generation at once,
        # and not in two walks. It would also thaw what the program has frozen.
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()
