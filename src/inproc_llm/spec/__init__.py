"""Speculative decoding: where drafts come from, and how long they should be."""

from __future__ import annotations

from ..engine.drafter import Drafter
from ..engine.loader.load import LoadedModel
from ..engine.sizing import Sizes
from ..errors import InvalidRequestError
from ..settings import DraftModel, Settings
from .base import DraftSource, can_rewind
from .custom import CustomProposer
from .draft_model import load_draft_model
from .jump_forward import JumpForwardProposer
from .ngram import NgramProposer
from .policy import Policy


def make_drafter(target: LoadedModel, sizes: Sizes, settings: Settings) -> Drafter | None:
    speculate, length = settings.speculate, settings.draft_tokens
    if speculate is None or length == 0:
        return None
    if not can_rewind(target.model):
        if speculate == "auto" and length is None:
            return None
        raise InvalidRequestError(
            f"{target.info.name} has recurrent layers, whose state cannot be rewound past a wrong "
            "draft. Leave `speculate` and `draft_tokens` unset."
        )
    sources: list[DraftSource] = [JumpForwardProposer()]
    if isinstance(speculate, DraftModel):
        small = load_draft_model(speculate, target, sizes, settings)
        return Policy([*sources, NgramProposer(), small], length, [small.runner.steps])
    sources.append(
        NgramProposer()
        if speculate == "auto"
        else CustomProposer(speculate, target.model.vocab_size)
    )
    return Policy(sources, length)
