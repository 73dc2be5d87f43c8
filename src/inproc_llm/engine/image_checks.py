"""Refuses a request whose images do not agree with its prompt, before the engine takes it."""

from __future__ import annotations

from ..errors import InvalidRequestError
from .types import EngineRequest, ImageRules, PromptImage


def check_images(
    request: EngineRequest, rules: ImageRules, hidden_size: int, step_tokens: int
) -> None:
    prompt, end = request.prompt, 0
    for number, image in enumerate(request.images, 1):
        if not image.spans:
            raise InvalidRequestError(f"Image {number} has no placeholders in the prompt.")
        for span in image.spans:
            if not end <= span.start < span.stop <= len(prompt):
                raise InvalidRequestError(
                    f"The placeholders of image {number}, from {span.start:,} to {span.stop:,}, "
                    f"overlap an earlier image's or lie outside the {len(prompt):,} tokens."
                )
            if prompt[span.start : span.stop].count(rules.token_id) != len(span):
                raise InvalidRequestError(
                    f"The prompt's tokens from {span.start:,} to {span.stop:,} should all be "
                    f"placeholders for image {number}, with the id {rules.token_id}."
                )
            if rules.two_way != "none":
                _check_two_way(number, span, len(prompt), step_tokens)
            end = span.stop
        _check_shapes(number, image, rules, hidden_size)


def check_scored_images(request: EngineRequest, rules: ImageRules, vocab_size: int) -> None:
    """A placeholder that lies outside the vocabulary has no logit."""
    is_scored = request.images[-1].spans[-1].stop - 1 > request.inspect_from
    if is_scored and request.sampling.prompt_logprobs is not None and rules.token_id >= vocab_size:
        raise InvalidRequestError(
            "prompt_logprobs cannot be used with images here: this model's placeholder, "
            f"{rules.token_id}, lies outside its vocabulary."
        )


def _check_two_way(number: int, span: range, prompt_length: int, step_tokens: int) -> None:
    if len(span) > step_tokens:
        raise InvalidRequestError(
            f"The {len(span):,} tokens of image {number} see each other, so they must run in one "
            f"step. Raise max_batch_tokens from {step_tokens:,} to {len(span):,} or more."
        )
    if span.stop == prompt_length:  # A prompt's last token is not always run.
        raise InvalidRequestError(f"The prompt ends inside image {number}, before its end marker.")


def _check_shapes(number: int, image: PromptImage, rules: ImageRules, hidden_size: int) -> None:
    grid, rows = image.grid, image.num_rows
    fills = grid is not None and min(grid) > 0 and grid[0] * grid[1] == len(image.spans[0]) == rows
    if not (fills if rules.has_grid else grid is None):
        raise InvalidRequestError(
            f"Image {number} has {rows:,} placeholders, which do not fit its grid, {grid}."
        )
    shape = (rules.levels, rows, hidden_size)
    if image.vectors is not None and image.vectors.shape != shape:
        raise InvalidRequestError(
            f"The vectors of image {number} have the shape {tuple(image.vectors.shape)}, and this "
            f"model needs {shape}."
        )
