"""What a target with recurrent layers needs before it can check drafts."""

from __future__ import annotations

from ..engine.loader.load import LoadedModel
from ..engine.models.base import is_hybrid
from ..engine.models.decoder import Decoder
from ..engine.models.layers.gated_delta_net import MAX_LOGGED_DRAFT
from ..engine.ops.request_table import MAX_DRAFT
from ..errors import InvalidRequestError
from ..settings import Settings


def allow_drafts(target: LoadedModel, settings: Settings) -> int:
    """Get the target ready for drafts, and return the longest that it can check."""
    if not is_hybrid(target.model):
        return MAX_DRAFT
    longest = settings.draft_tokens or MAX_LOGGED_DRAFT
    if longest > MAX_LOGGED_DRAFT:
        raise InvalidRequestError(
            f"draft_tokens is {longest}, but {target.info.name} has recurrent layers, which check "
            f"at most {MAX_LOGGED_DRAFT} draft tokens in a step. Lower it, or leave it unset."
        )
    assert isinstance(target.model, Decoder)  # No other model has recurrent state.
    target.model.add_draft_logs(longest)
    return longest
