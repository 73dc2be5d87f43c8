"""Computes the mask of allowed tokens for one sample, from its grammars and thinking budget."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...errors import InvalidRequestError
from ..grammar.compiler import Compiler, Grammar
from .parser import OutputLayout, Phase
from .reader import Reader

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MOST_GAP_TOKENS = 2


@dataclass(frozen=True)
class Rules:
    """The grammars and limits of one request's samples, all compiled before the first token."""

    entering: dict[Phase, tuple[Grammar, ...]] = field(default_factory=dict)
    """The alternative grammars that apply as each phase begins. A phase with none is free."""
    optional_call: Grammar | None = None
    """The grammar that applies once the model has begun a tool call of its own accord."""
    parallel_calls: bool = True
    banned_in_reasoning: frozenset[int] = frozenset()
    gap_tokens: frozenset[int] = frozenset()
    """Newlines that may stand between the reasoning and a bound answer."""
    budget: int | None = None
    closing_tokens: tuple[int, ...] = ()
    after_budget: tuple[Grammar, ...] = ()
    """Grammars that keep the model from reasoning again once its thinking budget is spent."""
    min_tokens: int = 0


class GrammarGuide:
    """Follows the output's phases, and enforces the grammars of each phase.

    Alternative grammars have a matcher each, because one lexer cannot tell where they diverge.
    """

    def __init__(
        self, compiler: Compiler, rules: Rules, layout: OutputLayout, reader: Reader
    ) -> None:
        self._compiler = compiler
        self._rules = rules
        self._layout = layout
        self._reader = reader
        self._phase = layout.start
        self._matchers: list[LLMatcher] = []
        self._optional = False
        self._blocks = 0
        self._gap = 0
        self._ended = False
        self._closing: list[int] = []
        self._bind(rules.entering.get(layout.start, ()))
        self._check_budget()

    @property
    def has_matchers(self) -> bool:
        return bool(self._matchers)

    @property
    def matchers(self) -> list[LLMatcher]:
        """The matchers, if the mask is the union of theirs and nothing else."""
        overruled = self._closing or self._ended or self._gap or self._phase is Phase.REASONING
        return [] if overruled else self._matchers

    def mask(self) -> bytes | None:
        if self._closing:
            return self._compiler.mask(frozenset(self._closing[:1]))
        if self._ended:
            return self._compiler.mask(self._compiler.end_token_ids)
        if self._phase is Phase.REASONING:
            return self._reasoning_mask()
        # llguidance's masks have a spare word when the logits fill the last one.
        masks = [m.compute_bitmask()[: self._compiler.mask_bytes] for m in self._matchers]
        if any(matcher.is_error() for matcher in self._matchers):
            self._keep([matcher for matcher in self._matchers if not matcher.is_error()])
            return self.mask()
        if masks and self._gap:
            masks.append(self._compiler.mask(self._rules.gap_tokens))
        return union(masks) if masks else None

    def forced(self) -> Sequence[int]:
        if self._closing:
            return tuple(self._closing)
        if len(self._matchers) != 1 or self._gap:
            return ()
        return self._matchers[0].compute_ff_tokens()

    def advance(self, token: int) -> None:
        if self._ended:
            return
        del self._closing[:1]
        if self._gap and token in self._rules.gap_tokens:
            self._gap -= 1
        elif self._matchers:
            self._gap = 0
            self._keep([matcher for matcher in self._matchers if matcher.consume_token(token)])
            if self._matchers and token in self._compiler.end_token_ids:
                # Only under ignore_eos does a sample go on from here.
                self._ended, self._matchers = not self._optional, []
                return
        self._reader.advance(token)
        parser = self._reader.parser
        if parser.phase is not self._phase:
            self._enter(parser.phase)
        if self._rules.optional_call is not None:
            self._follow_calls(self._rules.optional_call)
        self._check_budget()

    def _enter(self, phase: Phase) -> None:
        rules = self._rules
        was_reasoning, self._phase = self._phase is Phase.REASONING, phase
        if was_reasoning:
            spent = rules.budget is not None and self._reader.reasoning_tokens >= rules.budget
            self._closing = []
            self._bind(rules.entering.get(Phase.AFTER_REASONING) or rules.after_budget * spent)
            self._gap = _MOST_GAP_TOKENS if rules.gap_tokens else 0
        elif phase is Phase.REASONING:
            self._bind(())
        elif phase is Phase.ANSWER and self._layout.format.channels and phase in rules.entering:
            # Harmony's headers have grammars of their own; elsewhere the answer's is running.
            self._bind(rules.entering[phase])

    def _follow_calls(self, grammar: Grammar) -> None:
        parser = self._reader.parser
        if parser.blocks > self._blocks and parser.in_call and not self._matchers:
            matcher = grammar.new_matcher()
            tokens = self._tokens_of(parser.call_text)
            # If what is written already does not fit, the model is not writing a call after all.
            if matcher.try_consume_tokens(tokens) == len(tokens):
                self._matchers, self._optional = [matcher], True
        elif self._optional and self._matchers:
            may_go_on = not parser.in_call and self._rules.parallel_calls
            too_early = self._reader.tokens < self._rules.min_tokens
            if may_go_on or (too_early and self._matchers[0].is_stopped()):
                self._matchers = []
        self._blocks = parser.blocks

    def _tokens_of(self, folded: str) -> list[int]:
        tokens = []
        for part in self._layout.markers.split(folded):
            tokens += [part] if isinstance(part, int) else self._compiler.any_tokens(part.encode())
        pending = self._reader.detokenizer.pending
        return tokens + (self._compiler.any_tokens(pending) if pending else [])

    def _reasoning_mask(self) -> bytes | None:
        banned = self._rules.banned_in_reasoning
        if not banned:
            return None
        # A closing marker made of ordinary tokens must not end inside one that starts the answer.
        thinking, held = self._layout.format.thinking, self._reader.parser.cursor.unread
        if held and thinking is not None and thinking.close.startswith(held):
            harmless = b"\n" if self._rules.gap_tokens else b""
            banned |= self._compiler.overshooting(thinking.close[len(held) :], harmless)
        return self._compiler.mask(banned, allowed=False)

    def _check_budget(self) -> None:
        budget = self._rules.budget
        spent = budget is not None and self._reader.reasoning_tokens >= budget
        if spent and self._phase is Phase.REASONING and not self._closing:
            self._closing = list(self._rules.closing_tokens)

    def _bind(self, grammars: tuple[Grammar, ...]) -> None:
        self._matchers = [grammar.new_matcher() for grammar in grammars]
        self._optional = False

    def _keep(self, alive: list[LLMatcher]) -> None:
        """Keep the matchers in `alive`. If none is left of a required grammar, raise."""
        if not alive and not self._optional:
            reason = self._matchers[0].get_error().splitlines()[0][:300]
            raise InvalidRequestError(
                f"The constraint could not be kept after {self._reader.tokens:,} tokens: {reason}. "
                "Simplify it, and check that logit_bias and logits_processors leave it a token."
            )
        self._matchers = alive


def union(masks: list[bytes]) -> bytes:
    if len(masks) == 1:
        return masks[0]
    bits = functools.reduce(operator.or_, (int.from_bytes(mask) for mask in masks))
    return bits.to_bytes(len(masks[0]))
