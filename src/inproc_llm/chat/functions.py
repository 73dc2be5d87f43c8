"""Python functions as tools: a schema from the signature and docstring, and checked calls."""

from __future__ import annotations

import functools
import inspect
import json
import re
import threading
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_args, get_origin
from weakref import WeakKeyDictionary

from ..errors import InvalidRequestError
from .schemas import Schema, inlined, typed_schema

_HEADINGS = "Args|Arguments|Parameters|Returns?|Yields|Raises"
_SECTION = re.compile(rf"^(?:({_HEADINGS})(?::[ \t]*$|\n-+$)|(?=:(param|returns?|raises)\b))", re.M)


class Function:
    """A function that a model may call."""

    def __init__(self, target: Callable[..., Any]) -> None:
        import pydantic

        self.target = target
        described, bound = target, set[str]()
        while isinstance(described, functools.partial):
            bound |= described.keywords.keys()
            described = described.func
        self.name: str = getattr(described, "__name__", type(described).__name__)
        docstring, fields = inspect.getdoc(described), {}
        if isinstance(described, type) and issubclass(described, pydantic.BaseModel):
            # Not the docstring that it inherits. Its signature lacks its fields' descriptions.
            docstring, fields = inspect.cleandoc(described.__doc__ or ""), described.model_fields
        self.description, notes = _read_docstring(docstring or "")
        try:
            signature = inspect.signature(target, eval_str=True).parameters.values()
            # What `partial` has bound is the caller's, not the model's to change.
            self._parameters = [
                parameter
                for parameter in signature
                if parameter.name not in bound
                and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            ]
            takes_more = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature)
            self._model = _arguments_model(self.name, self._parameters, takes_more=takes_more)
            self.schema: Schema = inlined(self._model.model_json_schema())
            self.exact_schema = typed_schema(pydantic.TypeAdapter(self._model))
            """The schema for a grammar, where `schema` is the one that the model reads."""
        except (
            ValueError,
            TypeError,
            NameError,
            AttributeError,
            pydantic.PydanticUserError,
        ) as error:
            raise InvalidRequestError(
                f"Cannot make a tool of {self.name!r}: {str(error).splitlines()[0]} "
                "Annotate its parameters with JSON types, dataclasses or Pydantic classes."
            ) from error
        self._bound = bound
        if not takes_more:
            del self.schema["additionalProperties"]
        for name, schema in self.schema["properties"].items():
            if note := (name in fields and fields[name].description) or _note(notes, name):
                schema.setdefault("description", note)

    def bind(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """The call with validated arguments, or ValueError with what the model should mend."""
        import pydantic
        from pydantic.fields import FieldInfo

        if taken := self._bound & arguments.keys():
            raise ValueError(f"{', '.join(sorted(taken))}: Extra inputs are not permitted")
        try:
            checked = self._model.model_validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ValueError("; ".join(faults)) from error
        positional, named = [], dict(checked.model_extra or {})
        for place, parameter in enumerate(self._parameters):
            value = getattr(checked, f"field_{place}")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            elif parameter.name in arguments or isinstance(parameter.default, FieldInfo):
                named[parameter.name] = value
        return functools.partial(self.target, *positional, **named)


class Declaration(NamedTuple):
    """What a request needs of a function. It does not refer to the function."""

    tool: dict[str, Any]
    exact_schema: Schema


class Declarations:
    """Remembers the declarations of functions, which a batch asks for once for each row.

    Its keys are weak, since a function may hold the `LLM` that holds this.
    """

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Any, tuple[Any, Declaration]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def of(self, target: Callable[..., Any]) -> Declaration:
        with self._lock:
            try:
                outline, known = _outline(target), self._known.get(target)
            except (TypeError, ValueError, NameError, AttributeError):
                # It cannot be a weak key, or it has a fault that `Function` will name.
                return _declaration(target)
            if known is None or known[0] != outline:
                known = self._known[target] = outline, _declaration(target)
            return known[1]


def _declaration(target: Callable[..., Any]) -> Declaration:
    function = Function(target)
    named = {"name": function.name, "description": function.description}
    return Declaration({**named, "parameters": function.schema}, function.exact_schema)


def _outline(target: Callable[..., Any]) -> list[Any]:
    """What tells that a function was edited in place, or that a class it names was redefined."""
    described = target.func if isinstance(target, functools.partial) else target
    parameters = inspect.signature(target, eval_str=True).parameters.values()
    signature = [(each.name, _comparable(each.annotation), id(each.default)) for each in parameters]
    return [getattr(described, "__name__", None), described.__doc__, signature]


def _comparable(annotation: Any) -> Any:
    """An annotation that is kept as text makes a new `Field` each time, and no two are equal."""
    from pydantic.fields import FieldInfo

    if isinstance(annotation, FieldInfo):
        return repr(annotation)
    inside = get_args(annotation)
    return (get_origin(annotation), *map(_comparable, inside)) if inside else annotation


def _arguments_model(name: str, parameters: list[inspect.Parameter], *, takes_more: bool) -> Any:
    import pydantic

    # Aliases, because a parameter may be called `json` or `_id`, and a field may not.
    fields: dict[str, Any] = {
        f"field_{place}": (
            Annotated[
                Any if parameter.annotation is parameter.empty else parameter.annotation,
                pydantic.Field(alias=parameter.name),
            ],
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for place, parameter in enumerate(parameters)
    }
    config = pydantic.ConfigDict(extra="allow" if takes_more else "forbid")
    return pydantic.create_model(name, __config__=config, **fields)


def _read_docstring(docstring: str) -> tuple[str, str]:
    """The description, and the section on parameters, in Google, NumPy or Sphinx style."""
    description, *rest = _SECTION.split(docstring)
    sections = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
    wanted = ("Args", "Arguments", "Parameters", "param")
    notes = "\n".join(text for heading, field, text in sections if (heading or field) in wanted)
    return description.strip(), notes


def _note(notes: str, name: str) -> str:
    # The entry's first line, then the lines that are indented further.
    google = rf"(?::param (?:[^:\n]+ )?)?{name}(?: \([^\n]*?\))?:(.*)"
    numpy = rf"{name}(?: : .*)?$"
    found = re.search(rf"^([ \t]*)(?:{google}|{numpy})((?:\n\1[ \t]+.*)*)", notes, re.M)
    return " ".join(f"{found[2] or ''} {found[3]}".split()) if found else ""
