"""Loads a model's tokenizer from its files."""

from __future__ import annotations

import copy
import os
import re
import sys
from pathlib import Path
from typing import Any

import transformers
from transformers import (
    AutoConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from ...errors import InvalidRequestError, ModelLoadError
from ...settings import Settings
from ...utils import checks
from ...utils.collector import collector_paused
from ..models.config import IDEFICS3, QWEN3_VL
from ..models.hf_config import is_known
from ..models.qwen3_config import Qwen3Config
from .files import ModelFiles

_MISTRAL_TYPES = re.compile("mistral|mixtral|ministral|pixtral|voxtral")
# AutoTokenizer chooses by the hub id for some models of these owners.
_CHOSEN_BY_NAME = ("deepseek-ai/", "allenai/", "google/", "salesforce/", "stepfun-ai/")


def given_tokenizer(settings: Settings) -> Any:
    """The tokenizer that `tokenizer=` is, or names."""
    given = settings.tokenizer
    if hasattr(given, "image_processor") and hasattr(given, "tokenizer"):
        return _of_processor(given)
    if not isinstance(given, str | os.PathLike):
        _check_tokenizer(given)
        return given
    try:
        files = ModelFiles(given, None, settings.token, finds_gguf=False)
    except ModelLoadError as error:
        raise ModelLoadError(f"Cannot use tokenizer={os.fspath(given)!r}: {error}") from error
    if files.gguf:
        from .gguf import read_own_tokenizer

        return read_own_tokenizer(files)
    return read_tokenizer(files, _config_for_tokenizer(files), settings.trust_remote_code)


def _of_processor(processor: Any) -> Any:
    """Its tokenizer, with the template that the processor would use."""
    _check_tokenizer(processor.tokenizer)
    tokenizer = copy.copy(processor.tokenizer)
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return tokenizer


def _config_for_tokenizer(files: ModelFiles) -> Any:
    """transformers chooses a tokenizer's class by the model's type, too. Nothing else matters."""
    model_type = files.read_json("config.json").get("model_type", "")
    config = AutoConfig.for_model(model_type) if is_known(model_type) else PreTrainedConfig()
    config.name_or_path = files.name
    return config


def _check_tokenizer(given: Any) -> None:
    """Refuse a `tokenizer=` that the text layer cannot use."""
    if not isinstance(given, PreTrainedTokenizerBase):
        wanted = "a transformers tokenizer, a hub id or a folder"
        raise checks.invalid("tokenizer", wanted, given)
    if type(given).__name__ == "MistralCommonBackend":
        raise InvalidRequestError(
            "tokenizer is mistral-common's, which has no Jinja template and no added tokens. Leave "
            "it out, or load it with AutoTokenizer.from_pretrained(name, fix_mistral_regex=True)."
        )


def read_tokenizer(files: ModelFiles, config: Any, trust_remote_code: bool) -> Any:
    advice = "Add its files to the folder, or pass `tokenizer=`."
    settings = files.read_json("tokenizer_config.json")  # Its error names the file.
    with files.as_plain_text() as folder, collector_paused():
        try:
            if (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
                tokenizer = _from_tekken(folder / "tekken.json", settings.get("chat_template"))
            else:
                tokenizer = _from_folder(folder, config, settings, trust_remote_code)
        except Exception as error:  # transformers raises many kinds.
            raise ModelLoadError(
                f"Cannot load the tokenizer of {files.name}: {error} {advice}"
            ) from error
    # Given no vocabulary file, transformers makes some families a tokenizer of added tokens only.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ModelLoadError(f"{files.name} has no tokenizer. {advice}")
    # Models that also see images keep a template for their processor. In some, the tokenizer
    # still has that of the language model that they began as, which knows no images.
    if not tokenizer.chat_template or config.model_type in (*IDEFICS3, *QWEN3_VL):
        template = files.read_json("chat_template.json").get("chat_template")
        tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


def _from_folder(
    folder: Path, config: Any, settings: dict[str, Any], trust_remote_code: bool
) -> Any:
    options: dict[str, Any] = {}
    vocabulary = folder / "tokenizer.json"
    if _MISTRAL_TYPES.match(config.model_type) and vocabulary.exists():
        # Mistral published its Tekken vocabulary with another's splitting pattern. transformers
        # would also "fix" a vocabulary that is not Mistral's, in a model of the same type.
        options["fix_mistral_regex"] = b'"[INST]"' in vocabulary.read_bytes()
    if (folder / "tekken.json").exists():
        # Where mistral-common is installed, AutoTokenizer would choose its tokenizer.
        return PreTrainedTokenizerFast.from_pretrained(folder, **options)
    if _can_skip_auto_tokenizer(config, settings):
        from transformers.models.qwen2.tokenization_qwen2 import Qwen2Tokenizer

        return Qwen2Tokenizer.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=trust_remote_code, **options
    )


def _can_skip_auto_tokenizer(config: Any, settings: dict[str, Any]) -> bool:
    """Whether it would be slow to import, and would surely choose Qwen2Tokenizer."""
    return (
        isinstance(config, Qwen3Config)
        # Once it is imported it costs nothing, and the program may have registered classes with it.
        and "transformers.models.auto.tokenization_auto" not in sys.modules
        and settings.get("tokenizer_class") in ("Qwen2Tokenizer", "Qwen2TokenizerFast")
        and "auto_map" not in settings
        and not str(config.name_or_path).lower().startswith(_CHOSEN_BY_NAME)
    )


def _from_tekken(path: Path, chat_template: str | None) -> Any:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer: Any = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # mistral-common starts every text with it.
    if chat_template and not path.with_name("chat_template.jinja").exists():
        tokenizer.chat_template = chat_template
    return tokenizer
