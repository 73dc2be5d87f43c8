"""Says what a checkpoint is: a language model, a classifier on one, or neither."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import ModelLoadError, UnsupportedModelError
from ..models.config import MODEL_TYPES
from ..models.parameters import Parameter
from ..models.stored import StoredMatrix
from ..models.weights import Weights
from .info import ScoreHead

# By the end of a class's name: what it is, and the class of transformers that runs it.
_HEADS = {
    "TokenClassification": ("a token classifier", "AutoModelForTokenClassification"),
    "QuestionAnswering": ("a model that marks answers in a text", "AutoModelForQuestionAnswering"),
    "MultipleChoice": ("a multiple-choice classifier", "AutoModelForMultipleChoice"),
    "RewardModel": ("a reward model", "AutoModel"),
}
_CLASSIFIER = "SequenceClassification"
_CLASSIFIER_TENSOR = re.compile(r"(score|classifier)\.(\w+\.)*weight")
_SCORE_WEIGHT, _SCORE_BIAS = "score.weight", "score.bias"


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


def new_score_head(
    name: str, config: Any, tensors: Mapping[str, Tensor], matrices: Mapping[str, StoredMatrix]
) -> ScoreHead | None:
    """An empty head, if the checkpoint is a sequence classifier.

    Its tensors count too, since a config may not say so, and tied embeddings would pass for the
    head of a language model.
    """
    names = [*tensors, *matrices]
    heads = list(filter(_CLASSIFIER_TENSOR.fullmatch, names))
    is_stated = any(each.endswith(_CLASSIFIER) for each in config.architectures or ())
    if not is_stated and (not heads or any("lm_head." in each for each in names)):
        return None
    if not heads:
        raise ModelLoadError(f"{name} is a sequence classifier, but {_SCORE_WEIGHT} is missing.")
    if odd := [head for head in heads if head != _SCORE_WEIGHT]:
        kind = f"a classifier whose head is not one linear layer named score (it has {odd[0]})"
        raise _other_head(name, kind, f"AutoModelFor{_CLASSIFIER}")
    shape = (matrices if _SCORE_WEIGHT in matrices else tensors)[_SCORE_WEIGHT].shape
    weight = torch.zeros(tuple(shape), dtype=torch.float32, device="cpu")
    return ScoreHead(weight, weight.new_zeros(shape[:1]) if _SCORE_BIAS in tensors else None)


def list_score_head(head: ScoreHead, weights: Weights) -> None:
    """Have the head loaded and updated with the other weights."""
    for name, tensor in zip((_SCORE_WEIGHT, _SCORE_BIAS), head, strict=True):
        if tensor is not None:
            weights.parameters[name] = Parameter(tuple(tensor.shape), tensor.copy_)


def check_score_head(name: str, head: ScoreHead, hidden_size: int) -> None:
    if head.weight.shape[1:] != (hidden_size,):
        raise ModelLoadError(
            f"The weights of {name} do not fit its config: {_SCORE_WEIGHT} has the shape "
            f"{tuple(head.weight.shape)}, but the hidden size is {hidden_size}."
        )


def _other_head(name: str, kind: str, runner: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is {kind}. This engine runs language models and sequence classifiers. Run it "
        f"with transformers' {runner}."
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
