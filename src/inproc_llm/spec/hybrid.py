"""What a target with recurrent layers needs before it can check drafts."""

from __future__ import annotations

from ..engine.loader.load import LoadedModel
from ..engine.models.base import is_hybrid
from ..engine.ops.request_table import MAX_DRAFT
from ..errors import InvalidRequestError
from ..settings import Settings


def allow_drafts(target: LoadedModel, settings: Settings) -> int:
    """Get the target ready for drafts, and return the longest that it can check."""
    if not is_hybrid(target.model):
        return MAX_DRAFT
    if settings.speculate == "auto" and settings.draft_tokens is None:
        return 0
    raise InvalidRequestError(
        f"{target.info.name} has recurrent layers, whose state cannot be rewound past a wrong "
        "draft. Leave `speculate` and `draft_tokens` unset."
    )
