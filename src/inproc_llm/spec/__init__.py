"""Speculative decoding: where drafts come from, and how long they should be."""

from __future__ import annotations

from ..drafts import Drafter, Proposer
from ..engine.models.loader import LoadedModel
from ..engine.sizing import Sizes
from ..settings import Settings
from .custom import CustomDrafter


def make_drafter(target: LoadedModel, sizes: Sizes, settings: Settings) -> Drafter | None:
    if isinstance(settings.speculate, Proposer):
        return CustomDrafter(settings.speculate, settings.draft_tokens, target.model.vocab_size)
    return None
