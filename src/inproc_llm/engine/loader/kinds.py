"""Says what a checkpoint is, if it is not a language model that predicts the next token."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

from ...errors import UnsupportedModelError
from ..models.config import MODEL_TYPES

# By the end of a class's name: what it is, and the class of transformers that runs it.
_HEADS = {
    "SequenceClassification": ("a sequence classifier", "AutoModelForSequenceClassification"),
    "TokenClassification": ("a token classifier", "AutoModelForTokenClassification"),
    "QuestionAnswering": ("a model that marks answers in a text", "AutoModelForQuestionAnswering"),
    "MultipleChoice": ("a multiple-choice classifier", "AutoModelForMultipleChoice"),
    "RewardModel": ("a reward model", "AutoModel"),
}
_CLASSIFIER_TENSOR = re.compile(r"(score|classifier)\.(\w+\.)*weight")


def check_language_model(name: str, config: Any, classes: Iterable[str]) -> None:
    """`classes` are the names of the model's classes: a config's `architectures`."""
    if _is_encoder(config):
        raise UnsupportedModelError(
            f"{name} is an encoder ({config.model_type}): it reads a text in both directions, and "
            "cannot generate. This engine runs decoder-only language models, also for `embed`. "
            "Run it with sentence-transformers, or with transformers' `pipeline`."
        )
    for class_name in classes:
        for ending, (kind, runner) in _HEADS.items():
            if class_name.endswith(ending):
                raise _other_head(name, f"{kind} ({class_name})", runner)


def check_head(name: str, tensor_names: Collection[str]) -> None:
    """Refuse a classifier whose config does not say so. Tied embeddings would pass for its head."""
    head = next(filter(_CLASSIFIER_TENSOR.fullmatch, tensor_names), None)
    if head is not None and not any("lm_head." in each for each in tensor_names):
        kind, runner = _HEADS["SequenceClassification"]
        raise _other_head(name, f"{kind} (it has {head}, and no lm_head)", runner)


def _other_head(name: str, kind: str, runner: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is {kind}. It has no language-model head, so it cannot generate or score text. "
        f"Run it with transformers' {runner}."
    )


def _is_encoder(config: Any) -> bool:
    text_config = config.get_text_config()
    # Embedding models that began as decoders, such as EmbeddingGemma, say so in one of these.
    if getattr(text_config, "use_bidirectional_attention", None) in (True, "all"):
        return True
    if getattr(text_config, "is_causal", None) is False:
        return True
    if config.model_type in MODEL_TYPES:  # They are spared a slow import.
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    has_decoder = any(getattr(config, flag, False) for flag in ("is_decoder", "is_encoder_decoder"))
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not has_decoder
