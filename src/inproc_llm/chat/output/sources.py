"""The Lark text of a request's constraint and calls."""

from __future__ import annotations

import contextlib
import json
import logging

from ...errors import InvalidRequestError
from ..formats.base import CallSyntax
from ..grammar.compiler import Compiler
from ..grammar.lark import Lark, UnenforceableError
from ..grammar.limits import check_size
from ..grammar.schema_rules import json_rule
from ..schemas import Schema
from ..tokenizer.detokenizer import Markers

logger = logging.getLogger(__name__)

_ANY_OBJECT: Schema = {"type": "object"}
# With one of these, a schema can name keys outside its own `properties`.
_NAMING = ("required", "patternProperties", "propertyNames", "$ref", "allOf", "anyOf", "oneOf")
_MOST_REMEMBERED = 4096


class Sources:
    """Writes the Lark text of constraints and calls, and warns once of what it cannot enforce."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._vocabulary = vocabulary = compiler.encoder.vocabulary
        # Special tokens are left out of the decoded text, so a string has to spell those out.
        added = compiler.encoder.unspellable_ids - vocabulary.special_ids
        self._text_tokens = frozenset(id_ for id_ in added if id_ < vocabulary.logits_width)
        self._warned: set[int] = set()

    def new_lark(self, markers: Markers) -> Lark:
        tokens = self._text_tokens.union(markers.char_of) - self._compiler.end_token_ids
        return Lark(markers, tokens)

    def answer(self, option: str, source: str, validated: bool) -> str:
        if option != "response_format":
            check_size(source)
            return source
        lark = self.new_lark(Markers(self._vocabulary))
        rule = json_rule(lark, json.loads(source), answer=True)
        if not validated:
            self.warn_of_loose("The answer's schema", lark)
        return lark.source(rule)

    def calls(
        self,
        syntax: CallSyntax,
        marker_texts: tuple[str, ...],
        lead: str,
        tools: str,
        parallel: bool,
        forced: bool,
    ) -> str:
        markers = Markers(self._vocabulary, marker_texts)

        def checked(schemas: dict[str, Schema]) -> tuple[str, Lark]:
            lark = self.new_lark(markers)
            rule = syntax.rule(lark, schemas, parallel=parallel)
            self._compiler.compile(source := lark.source(f"{lark.exact(lead)} ({rule})"))
            return source, lark

        schemas = {name: _arguments_schema(schema) for name, schema in json.loads(tools).items()}
        with contextlib.suppress(UnenforceableError):
            source, lark = checked(schemas)
            if not lark.loose:
                return source
        for name, schema in schemas.items():
            try:
                self.warn_of_loose(f"The tool {name!r}", checked({name: schema})[1])
            except UnenforceableError as error:
                problem = f"The parameters of the tool {name!r} cannot be enforced: {error}."
                if forced:
                    advice = "Simplify them, or use tool_choice='auto'."
                    raise InvalidRequestError(f"{problem} {advice}") from None
                self._warn(f"{problem} Its arguments may be any object.")
                schemas[name] = _ANY_OBJECT
        try:
            return checked(schemas)[0]
        except UnenforceableError as error:
            raise InvalidRequestError(
                f"The {len(schemas):,} tools are too much for a grammar: {error}. Offer fewer."
            ) from None

    def warn_of_loose(self, subject: str, lark: Lark) -> None:
        if lark.loose:
            self._warn(
                f"{subject} has {', '.join(sorted(lark.loose))}, which a grammar cannot wholly "
                "enforce. The rest is enforced; check this in what the model writes."
            )

    def _warn(self, message: str) -> None:
        if hash(message) not in self._warned and len(self._warned) < _MOST_REMEMBERED:
            self._warned.add(hash(message))
            logger.warning("%s", message)


def _arguments_schema(parameters: Schema) -> Schema:
    """A function that lists no parameters takes none."""
    schema = {**parameters, "type": "object"}
    if schema.get("properties") in ({}, []) and not any(map(schema.get, _NAMING)):
        schema.setdefault("additionalProperties", False)
    return schema
