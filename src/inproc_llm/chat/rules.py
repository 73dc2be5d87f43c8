"""From a request's constraint, tools and thinking budget to the grammars that enforce them."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import InvalidRequestError
from .formats import harmony
from .grammar.compiler import Compiler, Grammar
from .grammar.constraints import Constraint
from .grammar.lark import Lark, UnenforceableError, json_value
from .guide import Rules
from .parser import Layout, Phase
from .schemas import Schema
from .tools import ToolOffer

logger = logging.getLogger(__name__)

RuleWriter = Callable[[Lark], str]
_ANY_OBJECT: Schema = {"type": "object"}
_MOST_REMEMBERED = 4096


@dataclass(frozen=True)
class Demands:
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
    """Compiles on the caller's thread, so the engine's never waits for it."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._unenforceable: set[int] = set()

    def answer(self, constraint: Constraint) -> Grammar:
        try:
            return self._compiler.compile(constraint.source)
        except UnenforceableError as error:
            raise InvalidRequestError(f"{constraint.option} cannot be enforced: {error}") from None

    def rules(self, layout: Layout, demands: Demands, min_tokens: int) -> Rules | None:
        """None if the output is free throughout."""
        format_, tools = layout.format, demands.tools
        reasons = format_.thinking is not None and layout.start in (Phase.OPENING, Phase.REASONING)
        budget = demands.budget if reasons else None
        if not (demands.bind or tools.callable or budget is not None):
            return None
        if demands.bind and min_tokens:
            raise InvalidRequestError(
                "min_tokens cannot go with a constraint or a forced tool call, which decide where "
                "the reply ends. Put the length into the constraint."
            )
        calls = self._calls_writer(layout, tools) if tools.callable else demands.whole
        answer = None
        if demands.constraint is not None:
            answer = self.answer(demands.constraint)
        answers = demands.whole is None and not tools.forced

        def alternatives(lead: str) -> tuple[Grammar, ...]:
            """For what is not reasoning. `lead` is what Harmony writes before a header."""
            writers = [calls] if calls else []
            if format_.channels and answers:
                writers.append(harmony.final_header_rule)
            own = (answer,) if answer and answers and not format_.channels else ()
            return (*(self._compile(layout, writer, lead) for writer in writers), *own)

        lead = harmony.NEXT_MESSAGE if format_.channels else ""
        entering: dict[Phase, tuple[Grammar, ...]] = {}
        if demands.bind:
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

        banned = self._compiler.end_token_ids if demands.bind else frozenset()
        if demands.bind and format_.channels:
            close = layout.markers.fold(harmony.END)
            banned |= {id_ for char, id_ in layout.markers.id_of.items() if char != close}
        has_gap = demands.bind and reasons and layout.trims_answer and not format_.channels
        spell = self._compiler.encoder.spell
        return Rules(
            entering,
            optional_call=self._compile(layout, calls) if calls and not demands.bind else None,
            parallel_calls=tools.parallel,
            banned_in_reasoning=banned,
            gap_tokens=frozenset(spell("\n") + spell("\n\n") if has_gap else ()),
            budget=budget,
            closing_tokens=self._closing_tokens(layout) if budget is not None else (),
            after_budget=alternatives(lead) if format_.channels and budget is not None else (),
            min_tokens=min_tokens,
        )

    def _compile(self, layout: Layout, writer: RuleWriter, lead: str = "") -> Grammar:
        lark = Lark(layout.markers)
        return self._compiler.compile(lark.source(f"{lark.exact(lead)} ({writer(lark)})"))

    def _closing_tokens(self, layout: Layout) -> tuple[int, ...]:
        close = layout.format.thinking.close if layout.format.thinking else ""
        token = layout.markers.id_of.get(layout.markers.fold(close))
        return (token,) if token is not None else tuple(self._compiler.encoder.spell(close))

    def _calls_writer(self, layout: Layout, tools: ToolOffer) -> RuleWriter:
        syntax = layout.format.calls
        schemas = {
            name: self._enforceable(layout, name, schema, forced=tools.forced)
            for name, schema in tools.callable.items()
        }

        def write(lark: Lark) -> str:
            return syntax.rule(lark, schemas, parallel=tools.parallel)

        try:
            self._compile(layout, write)
        except UnenforceableError as error:
            raise InvalidRequestError(
                f"The {len(schemas):,} tools are too much for one grammar: {error}. Offer fewer."
            ) from None
        return write

    def _enforceable(
        self, layout: Layout, name: str, parameters: Schema, *, forced: bool
    ) -> Schema:
        """The parameters, or any object if the call is optional and they cannot be enforced."""
        schema = {"type": "object", **parameters}
        if schema.get("properties") == {} and not schema.get("required"):
            schema.setdefault("additionalProperties", False)
        try:
            # As JSON first: the other syntaxes rely on a schema that llguidance has accepted.
            self._compiler.check(f"start: {json_value(schema, fixed_layout=False)}")
            lark = Lark(layout.markers)
            rule = layout.format.calls.rule(lark, {name: schema}, parallel=False)
            self._compiler.check(lark.source(rule))
        except (UnenforceableError, RecursionError) as error:
            problem = f"The parameters of the tool {name!r} cannot be enforced: {error}."
            if forced:
                raise InvalidRequestError(
                    f"{problem} Simplify them, or use tool_choice='auto'."
                ) from None
            key = hash((name, json.dumps(schema)))
            if key not in self._unenforceable and len(self._unenforceable) < _MOST_REMEMBERED:
                self._unenforceable.add(key)
                logger.warning("%s Its arguments may be any object.", problem)
            return _ANY_OBJECT
        return schema


def _reasoning_opener(layout: Layout) -> RuleWriter:
    opener = layout.format.thinking.open if layout.format.thinking else ""
    if layout.format.channels:
        return lambda lark: lark.exact(opener)
    # GLM writes a newline first. Where the marker is text, its last token may hold one too.
    return lambda lark: rf'"\n"? {lark.exact(opener)} /\n{{1,2}}/?'
