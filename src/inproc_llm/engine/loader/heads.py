"""Loads a trained head beside its target: from files of its own, or from the target's."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...errors import ModelLoadError, UnsupportedModelError
from ..memory import available_bytes, format_bytes
from ..models.config import LayerShape, read_model_config
from ..models.decoder import Decoder
from ..models.heads.base import Head, Vocabulary
from ..models.heads.config import Eagle3Config, HeadConfig, read_head_config
from ..models.heads.dflash import DFlashHead
from ..models.heads.eagle import Eagle3Head, MtpHead
from ..models.placement import without_callers_modes
from ..models.stored import StoredMatrix
from ..models.weights import Weights
from ..ops import Ops
from ..ops.types import LinearWeight
from .files import ModelFiles
from .fingerprint import Digesting, tensor_digest
from .load import LoadedModel
from .quantized import read_scheme, split_checkpoint
from .wrappers import Renamed

# What only training uses; the map of the vocabulary, which is read apart; and DSpark's estimate of
# acceptance, which the policy measures instead.
_SKIPPED = re.compile(r"t2d$|d2t$|verifier_|confidence_head\.|.*\.inv_freq$")
MTP_PREFIX = re.compile(r"(model\.)?mtp\.")


@dataclass(frozen=True)
class LoadedHead:
    head: Head
    identity: str
    """A digest of its config and its weights."""


def load_head(files: ModelFiles, target: LoadedModel, quantize: str | None) -> LoadedHead:
    """The config is checked before the weights are fetched."""
    model, info = target.model, target.info
    raw = files.read_config()
    config = read_head_config(raw, files.name, model, info.name, info.config.model_type)
    stored = files.tensors(or_pickled=True)
    tensors = Renamed(stored, {_own_name(name): name for name in stored})
    has = {name.removeprefix("layers.0.self_attn.") for name in tensors}
    # Trainers copy a config from the target's, and so may state what their layers do not have.
    layers = replace(
        config.layers,
        qk_norm="q_norm.weight" in has,
        qkv_bias="q_proj.bias" in has,
        output_bias="o_proj.bias" in has,
    )
    config = replace(config, layers=layers)

    def build(ops: Ops, weights: Weights) -> Head:
        vocabulary, shared = _vocabulary(config, files.name, tensors, target, weights)
        weights.rename = lambda name: None if _SKIPPED.match(name) or name in shared else name
        if isinstance(config, Eagle3Config):
            return Eagle3Head(config, ops, weights, vocabulary)
        return DFlashHead(config, ops, weights, vocabulary)

    return _fill(build, config, tensors, {}, f"the head {files.name}", model.ops, quantize)


def load_mtp(target: LoadedModel, quantize: str | None) -> LoadedHead | None:
    """The head that Qwen3.5's checkpoints hold. None if the target's has none."""
    model, info = target.model, target.info
    is_qwen3_5 = info.config.model_type.startswith("qwen3_5")
    if not (is_qwen3_5 and info.generates and isinstance(model, Decoder) and info.folder):
        return None
    files = ModelFiles(info.folder, None, None)
    stored = files.tensors()
    if not (names := {key: key for key in stored if MTP_PREFIX.match(key)}):
        return None
    name = f"the MTP head of {info.name}"
    scheme = read_scheme(files.read_config(), name)
    tensors, matrices = (
        Renamed(part, {MTP_PREFIX.sub("", key): key for key in part})
        for part in split_checkpoint(scheme, Renamed(stored, names), name)
    )
    own = read_model_config(info.config)
    layers = replace(own, layers=(LayerShape(0, None, own.layers[-1].moe),))
    config = HeadConfig(layers, (model.layer_count,), model.hidden_size, model.vocab_size)
    build = partial(MtpHead, config, vocabulary=Vocabulary(model.embedding, model.lm_head, None))
    return _fill(build, config, tensors, matrices, name, model.ops, quantize)


def _own_name(stored: str) -> str:
    name = stored.removeprefix("model.").removeprefix("logit_head.")
    return re.sub(r"^midlayer\.", "layers.0.", name)


def _fill(
    build: Callable[[Ops, Weights], Head],
    config: HeadConfig,
    tensors: Mapping[str, Tensor],
    matrices: Mapping[str, StoredMatrix],
    name: str,
    ops: Ops,
    quantize: str | None,
) -> LoadedHead:
    digesting = Digesting(tensors, matrices)
    weights = Weights(quantize, digesting.matrices)
    try:
        with without_callers_modes():
            head = build(ops, weights)
            if not matrices and (unused := weights.match(tensors)[2]):
                raise UnsupportedModelError(
                    f"There is a tensor {unused[0]} in {name}, which the heads that are supported "
                    "do not have."
                )
            # Host memory is taken only as it is written, and running out then ends the process.
            if ops.device.type == "cpu" and weights.nbytes > available_bytes(ops.device):
                raise MemoryError(f"it needs {format_bytes(weights.nbytes)}.")
            weights.fill(digesting, name)
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ModelLoadError(f"There is no room in memory for {name}: {error}") from error
    described = repr((config, ops.dtype, quantize, sorted(digesting.digests().items())))
    return LoadedHead(head, hashlib.blake2b(described.encode(), digest_size=16).hexdigest())


def _vocabulary(
    config: HeadConfig,
    name: str,
    tensors: Mapping[str, Tensor],
    target: LoadedModel,
    weights: Weights,
) -> tuple[Vocabulary, set[str]]:
    """Also the names of the head's tensors that are copies of the target's, and are not loaded."""
    model, hidden, shared = target.model, config.layers.hidden_size, set()

    def matrix(own: str, outputs: int, targets: LinearWeight | None) -> LinearWeight:
        key = f"{own}.weight"
        if targets is not None and (targets.out_features, targets.in_features) == (outputs, hidden):
            digest = _digest_of(target, own)
            if key not in tensors or tensor_digest(tensors[key]) == digest:
                shared.add(key)
                return targets
        if key not in tensors:
            raise ModelLoadError(
                f"The head {name} has no {key}, and cannot use that of {target.info.name}."
            )
        return weights.vocabulary(model.ops, own, outputs, hidden)

    embedding = matrix("embed_tokens", model.vocab_size, model.embedding)
    lm_head = matrix("lm_head", config.draft_vocab_size, model.lm_head)
    columns = _columns(name, tensors, config.draft_vocab_size, model.vocab_size)
    on_device = None if columns is None else columns.to(model.ops.device)
    return Vocabulary(embedding, lm_head, on_device), shared


def _digest_of(target: LoadedModel, matrix: str) -> bytes | None:
    name = {"embed_tokens": "model.embed_tokens.weight", "lm_head": "lm_head.weight"}[matrix]
    return target.info.weight_digests.get(target.model.weights.aliases.get(name, name))


def _columns(name: str, tensors: Mapping[str, Tensor], size: int, vocab_size: int) -> Tensor | None:
    """`d2t` has, for each column of the head's logits, how far above it its token's id is."""
    offsets = tensors.get("d2t")
    if size == vocab_size and (offsets is None or not offsets.any()):
        return None
    if offsets is None or offsets.shape != (size,) or offsets.is_floating_point():
        raise ModelLoadError(
            f"The head {name} drafts {size:,} of {vocab_size:,} tokens, but has no tensor d2t of "
            "as many integers to say which."
        )
    own = torch.arange(size, dtype=torch.int32, device="cpu")
    token_ids = own + offsets.long()
    if not 0 <= int(token_ids.min()) <= int(token_ids.max()) < vocab_size:
        raise ModelLoadError(f"The tensor d2t of the head {name} points outside the vocabulary.")
    return own.new_full((vocab_size,), -1).index_put_((token_ids,), own)
