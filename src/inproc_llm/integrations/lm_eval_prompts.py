"""lm-eval's prompts, rendered and encoded as its `HFLM` does it, so that results are comparable."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import jinja2
from lm_eval.utils import warning_once

from ..errors import InvalidRequestError

logger = logging.getLogger(__name__)


def encode(
    tokenizer: Any, start: str, add_bos: bool | None, text: str, add_special: bool | None
) -> list[int]:
    """`add_bos` is the model's argument, and `add_special` one call's, which comes first."""
    if add_special is None:
        add_special = add_bos is not False and not text.startswith(start)
    ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special, verbose=False)
    lacks_start = add_special and add_bos and ids[:1] != [tokenizer.bos_token_id]
    return [tokenizer.bos_token_id, *ids] if lacks_start else ids


def render_chat(
    tokenizer: Any,
    template: str | None,
    variables: dict[str, Any],
    messages: list[dict[str, str]],
    add_generation_prompt: bool,
) -> str:
    if not template:
        raise InvalidRequestError(
            "The model has no chat template. Leave out apply_chat_template, or give the setting "
            "chat_template."
        )
    render: Callable[[Any], str] = partial(
        tokenizer.apply_chat_template,
        chat_template=template,
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=not add_generation_prompt,
        **variables,
    )
    try:
        return render(messages)
    except jinja2.TemplateError as error:
        # A task's description is a system message, which some templates refuse.
        text = render([message for message in messages if message["role"] != "system"])
        warning_once(logger, f"As in HFLM, the system message is left out: {error}")
        return text
