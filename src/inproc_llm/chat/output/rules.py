"""From a request's constraint, tools and thinking budget to the grammars that enforce them."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from ...errors import InvalidRequestError
from ..formats import harmony
from ..grammar.compiler import Compiler, Grammar
from ..grammar.constraints import Constraint
from ..grammar.lark import Lark, UnenforceableError, either
from ..schemas import Schema
from ..tools import ToolOffer
from .guide import Rules
from .parser import OutputLayout, Phase

logger = logging.getLogger(__name__)

RuleWriter = Callable[[Lark], str]
_ANY_OBJECT: Schema = {"type": "object"}
_MOST_REMEMBERED = 4096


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
        self._reported: set[int] = set()

    def answer(self, constraint: Constraint) -> Grammar:
        try:
            return self._compiler.compile(constraint.source)
        except UnenforceableError as error:
            raise InvalidRequestError(f"{constraint.option} cannot be enforced: {error}") from None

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
        calls = self._calls_writer(layout, tools) if tools.callable else constraints.whole
        answer = None
        if constraints.constraint is not None:
            answer = self.answer(constraints.constraint)
        answers = constraints.whole is None and not tools.forced

        def alternatives(lead: str) -> tuple[Grammar, ...]:
            """The grammars for all but reasoning. `lead` is what Harmony writes before a header."""
            writers = [calls] if calls else []
            if format_.channels and answers:
                writers.append(harmony.final_header_rule)
            own = (answer,) if answer and answers and not format_.channels else ()
            return (*(self._compile(layout, writer, lead) for writer in writers), *own)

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
            optional_call=self._compile(layout, calls) if calls and not constraints.bind else None,
            parallel_calls=tools.parallel,
            banned_in_reasoning=banned,
            gap_tokens=frozenset(spell("\n") + spell("\n\n") if has_gap else ()),
            budget=budget,
            closing_tokens=self._closing_tokens(layout) if budget is not None else (),
            after_budget=alternatives(lead) if format_.channels and budget is not None else (),
            min_tokens=min_tokens,
        )

    def _compile(self, layout: OutputLayout, writer: RuleWriter, lead: str = "") -> Grammar:
        lark = Lark(layout.markers)
        return self._compiler.compile(lark.source(f"{lark.exact(lead)} ({writer(lark)})"))

    def _closing_tokens(self, layout: OutputLayout) -> tuple[int, ...]:
        close = layout.format.thinking.close if layout.format.thinking else ""
        token = layout.markers.id_of.get(layout.markers.fold(close))
        return (token,) if token is not None else tuple(self._compiler.encoder.spell(close))

    def _calls_writer(self, layout: OutputLayout, tools: ToolOffer) -> RuleWriter:
        def writer(schemas: dict[str, Schema]) -> RuleWriter:
            # Check the schemas as JSON first: other syntaxes need schemas that llguidance accepts.
            lark = Lark(layout.markers)
            self._compiler.check(lark.source(either(map(lark.json, schemas.values()))))
            return lambda lark: layout.format.calls.rule(lark, schemas, parallel=tools.parallel)

        def fault(schemas: dict[str, Schema]) -> str:
            try:
                lark = Lark(layout.markers)
                self._compiler.check(lark.source(writer(schemas)(lark)))
            except (UnenforceableError, RecursionError) as error:
                return str(error)
            return ""

        schemas = {name: _arguments_schema(schema) for name, schema in tools.callable.items()}
        if fault(schemas):
            for name, schema in schemas.items():
                if reason := fault({name: schema}):
                    self._report(name, schema, reason, forced=tools.forced)
                    schemas[name] = _ANY_OBJECT
            if reason := fault(schemas):
                raise InvalidRequestError(
                    f"The {len(schemas):,} tools are too much for a grammar: {reason}. Offer fewer."
                )
        return writer(schemas)

    def _report(self, name: str, schema: Schema, reason: str, *, forced: bool) -> None:
        problem = f"The parameters of the tool {name!r} cannot be enforced: {reason}."
        if forced:
            raise InvalidRequestError(f"{problem} Simplify them, or use tool_choice='auto'.")
        key = hash((name, json.dumps(schema)))
        if key not in self._reported and len(self._reported) < _MOST_REMEMBERED:
            self._reported.add(key)
            logger.warning("%s Its arguments may be any object.", problem)


def _arguments_schema(parameters: Schema) -> Schema:
    """A function that lists no parameters takes none."""
    schema = {"type": "object", **parameters}
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)
    return schema


def _reasoning_opener(layout: OutputLayout) -> RuleWriter:
    opener = layout.format.thinking.open if layout.format.thinking else ""
    if layout.format.channels:
        return lambda lark: lark.exact(opener)
    # GLM writes a newline first. Where the marker is text, its last token may hold one too.
    return lambda lark: rf'"\n"? {lark.exact(opener)} /\n{{1,2}}/?'
