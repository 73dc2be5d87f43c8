"""From a request's constraint, tools and thinking budget to the grammars that enforce them."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from ...errors import InvalidRequestError
from ..formats import harmony
from ..grammar.compiler import Compiler, Grammar
from ..grammar.constraints import Constraint
from ..grammar.lark import Lark, UnenforceableError
from ..tools import ToolOffer
from .guide import Rules
from .parser import OutputLayout, Phase
from .sources import Sources

RuleWriter = Callable[[Lark], str]
_CACHED_SOURCES = 64


@dataclass(frozen=True)
class OutputConstraints:
    """What a request asks of its output."""

    constraint: Constraint | None = None
    tools: ToolOffer = field(default_factory=ToolOffer)
    budget: int | None = None
    whole: RuleWriter | None = None
    """A rule for all that follows the reasoning, as a router's structural tag is."""

    @property
    def bind(self) -> bool:
        return self.constraint is not None or self.tools.forced or self.whole is not None


class RuleMaker:
    """Builds a request's `Rules` on the caller's thread, so the engine never waits to compile."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._sources = sources = Sources(compiler)
        # Each row of a batch asks for the same grammars, and writing one takes milliseconds.
        self._answer_source = functools.lru_cache(_CACHED_SOURCES)(sources.answer)
        self._calls_source = functools.lru_cache(_CACHED_SOURCES)(sources.calls)

    def answer(self, constraint: Constraint) -> Grammar:
        option, validated = constraint.option, constraint.parse is not None
        try:
            return self._compiler.compile(self._answer_source(option, constraint.source, validated))
        except UnenforceableError as error:
            raise InvalidRequestError(f"{option} cannot be enforced: {error}") from None

    def rules(
        self, layout: OutputLayout, constraints: OutputConstraints, min_tokens: int
    ) -> Rules | None:
        """None if the output is free throughout."""
        format_, tools = layout.format, constraints.tools
        reasons = format_.thinking is not None and layout.start in (Phase.OPENING, Phase.REASONING)
        budget = constraints.budget if reasons else None
        if not (constraints.bind or tools.callable or budget is not None):
            return None
        if constraints.bind and min_tokens:
            raise InvalidRequestError(
                "min_tokens cannot go with a constraint or a forced tool call, which decide where "
                "the reply ends. Put the length into the constraint."
            )
        answer = None
        if constraints.constraint is not None:
            answer = self.answer(constraints.constraint)
        answers = constraints.whole is None and not tools.forced

        def calls(lead: str) -> tuple[Grammar, ...]:
            if not tools.callable:
                whole = constraints.whole
                return (self._compile(layout, whole, lead),) if whole else ()
            offer = json.dumps(tools.callable), tools.parallel, tools.forced
            source = self._calls_source(format_.calls, layout.markers.texts, lead, *offer)
            return (self._compiler.compile(source),)

        def alternatives(lead: str) -> tuple[Grammar, ...]:
            """The grammars for all but reasoning. `lead` is what Harmony writes before a header."""
            if format_.channels and answers:
                return (*calls(lead), self._compile(layout, harmony.final_header_rule, lead))
            return (*calls(lead), *((answer,) if answer and answers else ()))

        lead = harmony.NEXT_MESSAGE if format_.channels else ""
        entering: dict[Phase, tuple[Grammar, ...]] = {}
        if constraints.bind:
            entering[Phase.OPENING] = alternatives("")
            if not format_.channels:
                entering[Phase.ANSWER] = entering[Phase.OPENING]
            entering[Phase.AFTER_REASONING] = alternatives(lead)
            if format_.thinking is not None and layout.start is Phase.OPENING:
                entering[Phase.OPENING] += (self._compile(layout, _reasoning_opener(layout)),)
        if format_.channels and answers:
            entering[Phase.ANSWER] = (answer,) if answer else ()
        elif format_.channels and layout.start is Phase.ANSWER:
            raise InvalidRequestError("A forced call or tag cannot continue a Harmony answer.")

        banned = self._compiler.end_token_ids if constraints.bind else frozenset()
        if constraints.bind and format_.channels:
            close = layout.markers.fold(harmony.END)
            banned |= {id_ for char, id_ in layout.markers.id_of.items() if char != close}
        has_gap = constraints.bind and reasons and layout.trims_answer and not format_.channels
        spell = self._compiler.encoder.spell
        return Rules(
            entering,
            optional_call=calls("")[0] if tools.callable and not constraints.bind else None,
            parallel_calls=tools.parallel,
            banned_in_reasoning=banned,
            gap_tokens=frozenset(spell("\n") + spell("\n\n") if has_gap else ()),
            budget=budget,
            closing_tokens=self._closing_tokens(layout) if budget is not None else (),
            after_budget=alternatives(lead) if format_.channels and budget is not None else (),
            min_tokens=min_tokens,
        )

    def _compile(self, layout: OutputLayout, writer: RuleWriter, lead: str = "") -> Grammar:
        lark = self._sources.new_lark(layout.markers)
        source = lark.source(f"{lark.exact(lead)} ({writer(lark)})")
        self._sources.warn_of_loose("The structural tag", lark)
        return self._compiler.compile(source)

    def _closing_tokens(self, layout: OutputLayout) -> tuple[int, ...]:
        close = layout.format.thinking.close if layout.format.thinking else ""
        token = layout.markers.id_of.get(layout.markers.fold(close))
        return (token,) if token is not None else tuple(self._compiler.encoder.spell(close))


def _reasoning_opener(layout: OutputLayout) -> RuleWriter:
    opener = layout.format.thinking.open if layout.format.thinking else ""
    if layout.format.channels:
        return lambda lark: lark.exact(opener)
    # GLM writes a newline first. Where the marker is text, its last token may hold one too.
    return lambda lark: rf'"\n"? {lark.exact(opener)} /\n{{1,2}}/?'
