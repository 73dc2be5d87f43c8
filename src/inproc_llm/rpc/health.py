"""Tells an engine that is stuck from one that is merely busy."""

from __future__ import annotations

import time

from ..engine.engine import Engine

STUCK_SECONDS = 120.0
"""No step takes this long, however full the batch and the queue."""


def stuck_because(engine: Engine) -> str | None:
    since = engine.busy_since
    if since is not None and (seconds := time.monotonic() - since) > STUCK_SECONDS:
        return f"The engine is stuck: one step has run for {seconds:.0f} seconds."
    return None
