"""Speculative decoding: where drafts come from, and how long they should be."""

from __future__ import annotations

from ..engine.drafter import Drafter
from ..engine.loader.load import LoadedModel
from ..settings import DraftModel, Settings
from .base import DraftSource
from .custom import CustomProposer
from .draft_model import DraftModelSpeculator
from .hybrid import allow_drafts
from .jump_forward import JumpForwardProposer
from .ngram import NgramProposer
from .policy import Policy


def make_drafter(target: LoadedModel, settings: Settings) -> Drafter | None:
    speculate, length = settings.speculate, settings.draft_tokens
    if speculate is None or length == 0:
        return None
    if not (longest := allow_drafts(target, settings)):
        return None
    sources: list[DraftSource] = [JumpForwardProposer()]
    if isinstance(speculate, DraftModel):
        speculator = DraftModelSpeculator(speculate, target, settings)
        share = speculator.model.weights.nbytes / target.model.weights.nbytes
        return Policy([*sources, NgramProposer()], length, speculator, share, longest)
    vocab_size = target.model.vocab_size
    sources.append(
        NgramProposer() if speculate == "auto" else CustomProposer(speculate, vocab_size)
    )
    return Policy(sources, length, longest=longest)
