"""Speculative decoding: where drafts come from, and how long they should be."""

from __future__ import annotations

import logging

from ..engine.drafter import Drafter
from ..engine.loader.files import ModelFiles
from ..engine.loader.heads import load_head, load_mtp
from ..engine.loader.load import LoadedModel
from ..engine.models.heads.config import head_variant
from ..engine.runner.speculator import Speculator
from ..errors import InvalidRequestError, ModelLoadError, UnsupportedModelError
from ..settings import DraftModel, Settings
from .base import DraftSource
from .custom import CustomProposer
from .draft_model import DraftModelSpeculator
from .heads import HeadSpeculator
from .hybrid import allow_drafts
from .jump_forward import JumpForwardProposer
from .ngram import NgramProposer
from .policy import Policy

logger = logging.getLogger(__name__)


def make_drafter(target: LoadedModel, settings: Settings) -> Drafter | None:
    speculate, length = settings.speculate, settings.draft_tokens
    if speculate is None or length == 0:
        return None
    if not target.info.generates:
        if speculate != "auto" or length is not None:
            raise InvalidRequestError(
                f"{target.info.name} has no language-model head, so it takes no drafts. Leave "
                "speculate and draft_tokens unset."
            )
        return None
    longest = allow_drafts(target, settings)
    sources: list[DraftSource] = [JumpForwardProposer()]
    speculator: Speculator | None
    if isinstance(speculate, DraftModel):
        speculator = _load_speculator(speculate, target, settings)
    elif speculate == "auto":
        speculator = _own_head(target, settings)
    else:
        sources.append(CustomProposer(speculate, target.model.vocab_size))
        return Policy(sources, length, longest=longest)
    share = speculator.bytes_of_a_pass / target.model.weights.nbytes if speculator else 1.0
    lookup = NgramProposer(target.vision.rules.token_id if target.vision else None)
    return Policy([*sources, lookup], length, speculator, share, longest)


def _load_speculator(source: DraftModel, target: LoadedModel, settings: Settings) -> Speculator:
    files = ModelFiles(source.model, source.revision, settings.token)
    if head_variant(files.read_config()) is None:
        return DraftModelSpeculator(source, target, settings)
    head = load_head(files, target, source.quantize)
    return HeadSpeculator(head, target.info.context, settings.draft_tokens)


def _own_head(target: LoadedModel, settings: Settings) -> Speculator | None:
    try:
        head = load_mtp(target, settings.quantize)
    except (ModelLoadError, UnsupportedModelError) as error:
        # Nobody asked for it, and the model runs without it.
        logger.warning("Drafts will come from lookup alone. %s", str(error))
        return None
    return HeadSpeculator(head, target.info.context, settings.draft_tokens) if head else None
