"""Warnings for calls that are valid, but that surprise a newcomer to thinking models."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any

from ..chat.processor import ChatProcessor
from ..engine.loader.info import ModelInfo
from ..options import SamplingParams
from ..results import Reply

logger = logging.getLogger(__name__)

_THINKING_TEMPLATE = re.compile(r"<think>|\[THINK\]|enable_thinking|<\|channel\|>")


class Advice:
    """Gives each warning once for a model."""

    def __init__(self, info: ModelInfo, chat_processor: ChatProcessor, context: int) -> None:
        self._name, self._context = info.name, context
        thinks = chat_processor.format_name == "harmony" or bool(
            _THINKING_TEMPLATE.search(chat_processor.chat_template or "")
        )
        self._unsaid = {"cut off"}
        if thinks and "temperature" not in info.sampling_defaults:
            self._unsaid.add("greedy")

    def check_request(self, chat: bool, given: Mapping[str, Any], sampling: SamplingParams) -> None:
        """Warn if reasoning is about to run greedily and without a limit, and nobody chose that."""
        if not chat or "greedy" not in self._unsaid:
            return
        switch = given.get("chat_template_kwargs", {}).get("enable_thinking", True)
        thinks = given.get("thinking", switch) and given.get("reasoning_effort") != "none"
        chosen = given.keys() & {"temperature", "max_thinking_tokens"}
        if thinks and not chosen and sampling.temperature == 0 and sampling.max_tokens is None:
            self._say(
                "greedy",
                f"{self._name} has no generation_config.json that turns sampling on, so it "
                "decodes greedily. A thinking model can then loop until its context of "
                f"{self._context:,} tokens is full. Give the temperature that its model card "
                "advises, or max_tokens, max_thinking_tokens or thinking=False.",
            )

    def check_reply(self, reply: Reply) -> None:
        """Warn if a sample reached its limit before its answer had begun."""
        for choice in reply.choices:
            answered = choice.text or choice.tool_calls
            if choice.finish_reason == "length" and choice.reasoning and not answered:
                self._say(
                    "cut off",
                    f"The reply was cut off after {len(choice.token_ids):,} tokens, inside its "
                    "reasoning, so its text is empty. Raise max_tokens, shorten the reasoning "
                    "with max_thinking_tokens, or turn it off with thinking=False.",
                )

    def _say(self, topic: str, message: str) -> None:
        try:
            self._unsaid.remove(topic)  # Of several threads, only one succeeds.
        except KeyError:
            return
        logger.warning("%s", message)
