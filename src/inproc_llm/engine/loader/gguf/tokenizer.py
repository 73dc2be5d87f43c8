"""Builds the tokenizer that a GGUF file describes, so that it gives the original's ids."""

from __future__ import annotations

import logging
import re
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from ....errors import ModelLoadError, UnsupportedModelError
from ....utils.collector import collector_paused
from .header import Header

logger = logging.getLogger(__name__)

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_BYTES = 256
_SPECIAL_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_END_TOKENS = {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"}
"""A file seldom lists all the end tokens of its model, so llama.cpp too knows these by name."""
_MARKER = re.compile(r"<.+>|\[.+\]")
_ADVICE = "Pass `tokenizer=` with the hub id of the model that it was made from."

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)


class _Splitting(NamedTuple):
    """What a file leaves out of a byte-level tokenizer, and only names in `tokenizer.ggml.pre`."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    """Whether a word that is a token is taken whole."""
    adds_bos: bool = False
    """For a file that does not say."""
    nfc: bool = False


_SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting((_LLAMA3,), True, True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_QWEN2,), nfc=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_TEKKEN,), True, True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting((_LLAMA3,))),  # Phi-4's is "dbrx".
    "gpt-2": _Splitting((_GPT2,)),
}


def check_tokenizer(header: Header) -> None:
    """Refuse a tokenizer that we would have to guess at."""
    kind = header.get("tokenizer.ggml.model", str, "none")
    if kind in ("none", "no_vocab"):
        raise ModelLoadError(f"{header.path} has no tokenizer. {_ADVICE}")
    if kind not in ("gpt2", "llama"):
        raise UnsupportedModelError(
            f"{header.path} has a tokenizer of the kind {kind!r}, which is not supported. {_ADVICE}"
        )
    pre = header.get("tokenizer.ggml.pre", str, "default")
    if pre not in (_SPLITTINGS if kind == "gpt2" else ("default",)):
        fault = "does not name its" if pre == "default" else f"has {pre!r}, an unknown"
        raise UnsupportedModelError(
            f"{header.path} {fault} pre-tokenizer, so text could get the wrong ids. {_ADVICE}"
        )
    for key in ("precompiled_charsmap", "remove_extra_whitespaces", "normalizer.lowercase"):
        if header.metadata.get(f"tokenizer.ggml.{key}"):
            raise UnsupportedModelError(
                f"{header.path} has tokenizer.ggml.{key}, which is not supported. {_ADVICE}"
            )


def special_ids(header: Header) -> dict[str, int | None]:
    """The ids of the start, end, unknown and padding tokens, by transformers' short names."""
    is_sentencepiece = header.metadata.get("tokenizer.ggml.model") == "llama"
    usual = {"unk": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    ids = {name: _token_id(header, key, usual.get(name)) for name, key in _SPECIAL_KEYS.items()}
    # The converter copies a config's `pad_token_id: 0` and `bos_token_id: 1`, which to Llama 3
    # and Qwen are "!" and a quotation mark.
    adds_bos = header.metadata.get("tokenizer.ggml.add_bos_token")
    unused = ("unk", "pad") if adds_bos else ("unk", "pad", "bos")
    return ids | {name: None for name in unused if _is_text(header, ids[name])}


def end_token_ids(header: Header) -> list[int]:
    listed = [special_ids(header)["eos"], _token_id(header, "eot"), _token_id(header, "eom")]
    named = [id_ for id_, token in enumerate(_tokens(header)) if token in _END_TOKENS]
    return sorted({id_ for id_ in listed + named if id_ is not None})


def build_tokenizer(header: Header) -> Any:
    with collector_paused():
        try:
            return _build(header)
        except (ModelLoadError, UnsupportedModelError):
            raise
        except Exception as error:  # tokenizers raises plain exceptions.
            raise ModelLoadError(
                f"Cannot load the tokenizer of {header.path}: {error}. {_ADVICE}"
            ) from error


def _tokens(header: Header) -> list[str]:
    return header.get_list("tokenizer.ggml.tokens", str, [])  # type: ignore[no-any-return]


def _token_id(header: Header, key: str, default: int | None = None) -> int | None:
    token_id: int | None = header.get(f"tokenizer.ggml.{key}_token_id", int, default)
    # llama.cpp ignores an id that is no token's, and converters write -1 for "none".
    return token_id if token_id is not None and 0 <= token_id < len(_tokens(header)) else None


def _is_text(header: Header, token_id: int | None) -> bool:
    """Whether a token is ordinary text, which as a special one would be cut out of words."""
    if token_id is None or _MARKER.fullmatch(_tokens(header)[token_id]):
        return False
    types = header.get_list("tokenizer.ggml.token_type", int, [])
    return token_id >= len(types) or bool(types[token_id] == _NORMAL)


def _build(header: Header) -> Any:
    tokens = header.get_list("tokenizer.ggml.tokens", str)
    types = header.get_list("tokenizer.ggml.token_type", int, None) or [_NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens, and {len(types)} types of tokens")
    # The converter fills the vocabulary up to the embedding's size, with tokens of its own.
    size = len(tokens)
    while size and tokens[size - 1] == f"[PAD{size - 1}]":
        size -= 1
    vocabulary = dict(zip(tokens, range(size), strict=False))
    if len(vocabulary) < size:
        twice = next(token for id_, token in enumerate(tokens) if vocabulary[token] != id_)
        raise ValueError(f"it has the token {twice!r} twice")
    # transformers copies the tokenizer that it is given, by way of JSON, so it gets an empty one.
    empty = Tokenizer(models.BPE())
    tokenizer: Any = PreTrainedTokenizerFast(
        tokenizer_object=empty, chat_template=_chat_template(header)
    )
    backend, adds_bos = tokenizer.backend_tokenizer, True
    if header.metadata["tokenizer.ggml.model"] == "llama":
        _fill_sentencepiece(backend, header, vocabulary, types)
    else:
        splitting = _SPLITTINGS[header.metadata["tokenizer.ggml.pre"]]
        backend.model = models.BPE(
            vocabulary, _merges(header, types), ignore_merges=splitting.ignore_merges
        )
        _split_bytes(backend, splitting)
        adds_bos = splitting.adds_bos
    ids = {name: id_ for name, id_ in special_ids(header).items() if id_ is not None}
    named = {*ids.values()}
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _USER_DEFINED or id_ in named)
            for id_, (token, kind) in enumerate(zip(vocabulary, types, strict=False))
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or id_ in named
        ]
    )
    for name, id_ in ids.items():
        setattr(tokenizer, f"{name}_token", backend.id_to_token(id_))
    tokenizer.add_bos_token = header.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
    tokenizer.add_eos_token = header.get("tokenizer.ggml.add_eos_token", bool, False)
    return tokenizer


def _merges(header: Header, types: list[int]) -> list[Any]:
    listed = header.get_list("tokenizer.ggml.merges", str, [])
    if not listed and types.count(_NORMAL) > _BYTES:
        raise ValueError("it has no merges")
    return [tuple(merge.split(" ")) for merge in listed]


def _split_bytes(backend: Any, splitting: _Splitting) -> None:
    if splitting.nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()


def _fill_sentencepiece(
    backend: Any, header: Header, vocabulary: dict[str, int], types: list[int]
) -> None:
    """As transformers' LlamaTokenizer, which adds a space only at the start, if none is there."""
    scores = header.get_list("tokenizer.ggml.scores", float)
    pieces = zip(vocabulary, scores, types, strict=False)
    ranked = {token: score for token, score, kind in pieces if kind == _NORMAL}
    if len({*ranked.values()}) == 1:
        # Converted from a tokenizer.json, which has no scores. SentencePiece numbers its pieces
        # in the order of their merges, except that it merges runs of spaces last.
        ranked = {t: -vocabulary[t] if t.strip("▁") else -len(vocabulary) for t in ranked}
    merges = generate_merges({token: vocabulary[token] for token in ranked}, ranked)
    unknown = special_ids(header)["unk"]
    name = None if unknown is None else _tokens(header)[unknown]
    backend.model = models.BPE(
        vocabulary, merges, unk_token=name, fuse_unk=True, byte_fallback=True
    )
    pads = header.get("tokenizer.ggml.add_space_prefix", bool, True)
    scheme = "first" if pads else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + ([decoders.Strip(" ", left=1)] if pads else []))


def _chat_template(header: Header) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    default: str | None = header.get(key, str, None)
    if default and "{" not in default:  # Such as "mistral-v7", which llama.cpp has in its code.
        logger.warning("%s only names its chat template, %r. %s", header.path, default, _ADVICE)
        default = None
    others = [name for name in header.metadata if name.startswith(f"{key}.")]
    named = {name.removeprefix(f"{key}."): header.get(name, str) for name in others}
    return named | ({"default": default} if default else {}) if named else default
