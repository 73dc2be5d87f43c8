"""What the worker tells the router about its model, so that both make the same prompts."""

from __future__ import annotations

import io
import json
import logging
import shutil
import tempfile
import threading
import zipfile
from pathlib import Path
from typing import Any

from smg_grpc_proto.generated import common_pb2

from ..errors import InvalidRequestError, LLMError
from ..frontend.runtime import Runtime

logger = logging.getLogger(__name__)

_HARMONY_TYPE = "gpt_oss"
_HARMONY_ARCHITECTURE = "GptOssForCausalLM"
_HARMONY_NAME = "gpt-oss"
# The router takes every reply to start inside the reasoning if the template has a switch for it,
# and a parser would then take a constrained answer for reasoning. These words in the template's
# text tell it otherwise, and as a comment they leave the prompt as it is.
_NOT_OPENED = "{# set enable_thinking = false #}"
_UNSURE = (
    "This model's prompt opens its reasoning, so a router with no reasoning parser will put that "
    "into constrained answers and lose forced calls. Say whether it has one: "
    "reasoning_parser=True or False (--reasoning-parser or --no-reasoning-parser)."
)
_ROUTER_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class ModelInfoExporter:
    """Gives the router the model's metadata and tokenizer files.

    The router tries an advertised path before it asks for the tokenizer, and a hub id or the
    model's folder could hold another revision or template than the one in use. So the path is a
    private folder with this engine's own files: a router on this host reads it, and one elsewhere
    finds nothing there and fetches the same files by GetTokenizer.
    """

    def __init__(self, runtime: Runtime, served_name: str, reasoning_parser: bool | None) -> None:
        self._reasoning_parser = reasoning_parser
        self._runtime = runtime
        self._served_name = served_name
        self._harmony = runtime.chat_processor.format_name == "harmony"
        if _HARMONY_NAME in served_name.lower() and not self._harmony:
            raise InvalidRequestError(
                f"The router renders Harmony prompts for a model named {served_name!r}, but this "
                f"LLM's chat format is {runtime.chat_processor.format_name!r}. Give a "
                f"served_name without {_HARMONY_NAME!r}."
            )
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._bundle = b""
        self._why_no_images: str | None = None

    def check_takes_images(self) -> None:
        """A router that was not told how to prepare images would do it by its own defaults."""
        if self._why_no_images is not None:
            raise InvalidRequestError(self._why_no_images)

    def model_info(self) -> dict[str, Any]:
        """The fields of GetModelInfo. The first call writes files, which takes seconds."""
        runtime = self._runtime
        config, tokenizer = runtime.info.config, runtime.tokenizer
        model_type, architectures = config.model_type, list(config.architectures or ())
        # The router renders with Harmony if either the model type or the architecture is gpt-oss's.
        if self._harmony:
            model_type = _HARMONY_TYPE
        elif model_type == _HARMONY_TYPE or _HARMONY_ARCHITECTURE in architectures:
            model_type, architectures = "", []
        # The router's own default temperature is 1, also for a model that is greedy here.
        defaults = {"temperature": 0.0, **runtime.info.sampling_defaults}
        context = runtime.engine.sizes.step.max_model_len
        labels = config.id2label if runtime.info.score_head else {}
        folder = self._export()
        sees = runtime.vision is not None and self._why_no_images is None
        return {
            "model_path": self._served_name,
            "served_model_name": self._served_name,
            "tokenizer_path": str(folder),
            "is_generation": runtime.info.generates,
            "id2label_json": json.dumps(labels) if labels else "",
            "num_labels": len(labels),
            "model_type": model_type,
            "architectures": architectures,
            "model_dtype": str(runtime.dtype).removeprefix("torch."),
            "supports_vision": sees,
            "supports_multimodal": sees,
            "supported_modalities": [common_pb2.IMAGE] if sees else [],
            # The router's default of bfloat16 would round the pixels, which no local call does.
            "multimodal_encoder_dtype": "float32" if sees else "",
            "max_context_length": context,
            "max_req_input_len": context - 1,
            "vocab_size": runtime.engine.vocab_size,
            "eos_token_ids": sorted(runtime.chat_processor.end_token_ids),
            "pad_token_id": tokenizer.pad_token_id,
            "bos_token_id": tokenizer.bos_token_id,
            "default_sampling_params_json": json.dumps(
                {name: defaults[name] for name in _ROUTER_DEFAULTS if name in defaults}
            ),
        }

    def tokenizer_zip(self) -> bytes:
        self._export()
        return self._bundle

    def close(self) -> None:
        with self._lock:
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)
            self._bundle = b""

    def _export(self) -> Path:
        with self._lock:
            if self._folder is None:
                files = self._files()
                buffer = io.BytesIO()
                folder = Path(tempfile.mkdtemp(prefix="inproc-llm-tokenizer-"))
                with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
                    for name, text in files.items():
                        bundle.writestr(name, text)
                        (folder / name).write_text(text, encoding="utf-8")
                self._folder, self._bundle = folder, buffer.getvalue()
            return self._folder

    def _files(self) -> dict[str, str]:
        runtime = self._runtime
        with tempfile.TemporaryDirectory() as scratch:
            runtime.tokenizer.save_pretrained(scratch)
            vocabulary, settings = (
                json.loads((Path(scratch) / name).read_bytes())
                for name in ("tokenizer.json", "tokenizer_config.json")
            )
        # A tokenizer remembers the padding and truncation of its last call, and saves them.
        vocabulary.update(padding=None, truncation=None)
        settings.pop("chat_template", None)
        ends = {"eos_token_id": sorted(runtime.chat_processor.end_token_ids)}
        files = {
            "tokenizer.json": json.dumps(vocabulary, ensure_ascii=False),
            "tokenizer_config.json": json.dumps(settings),
            "config.json": runtime.info.config.to_json_string(),
            "generation_config.json": json.dumps(ends),
        }
        if runtime.vision is not None:
            try:
                files["preprocessor_config.json"] = runtime.vision.processor_config()
            except LLMError as error:
                self._why_no_images = f"This worker serves only text. {error}"
                logger.warning(self._why_no_images)
        if (template := runtime.chat_processor.chat_template) is not None:
            files["chat_template.jinja"] = self._for_any_router(template)
        return files

    def _for_any_router(self, template: str) -> str:
        """The template, such that constraints hold whether or not the router has a parser."""
        if self._reasoning_parser is not None:
            return template
        opener = self._runtime.chat_processor.reasoning_opened_by()
        if opener == "prompt":
            logger.warning(_UNSURE)
        if opener == "model" and "enable_thinking" in template:
            return template.removesuffix("\n") + _NOT_OPENED
        return template
