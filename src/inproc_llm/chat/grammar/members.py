"""Rules for an object's members in any order, each at most once and the required ones present.

A Lark rule of llguidance may carry a parameter of 64 bits, and ours has a bit for each key.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .lark import Lark, either

_BITS = 64
# Where the number of members is bounded, these bits count the optional ones.
_COUNT_FROM, _COUNT, _MOST_COUNTED = 48, "[48:64]", 2**16 - 1
_ALWAYS, _NEVER = "true", "not(true)"


class Ending(NamedTuple):
    """What comes after a member: `more` if another follows, and else `last`."""

    more: str
    last: str
    only_more: str | None = None
    """Stands for `more` where the object cannot end yet."""
    only_last: str | None = None
    """Stands for `last` where no other member can follow."""


Forms = list[tuple[str, Ending]]
"""The ways to write a member: each is a rule for its key and value, and what ends it."""


class Spelling(Protocol):
    """How a syntax writes the members of an object."""

    def key(self, key: str) -> str: ...

    def other_key(self, condition: str | None, listed: list[str]) -> str:
        """A key that is not one of `listed`, and whose text meets the terminal `condition`."""

    def member(self, key: str, schemas: Sequence[Any]) -> Forms:
        """The ways to write a member whose key has the rule `key`. Empty if no value fits."""


@dataclass
class Members:
    """The members that an object may have, with `listed` in the schema's order."""

    listed: dict[str, Forms]
    required: Sequence[str] = ()
    unlisted: Forms = field(default_factory=list)
    span: tuple[int, float] = (0, math.inf)
    needs: Sequence[tuple[str, str]] = ()

    @property
    def may_be_empty(self) -> bool:
        return not self.required and not self.span[0]

    @property
    def possible(self) -> bool:
        least, most = self.span
        available = math.inf if self.unlisted else len(self.listed)
        present = all(key in self.listed for key in self.required)
        return present and max(least, len(self.required)) <= min(most, available)

    def rule(self, lark: Lark, *, ordered: bool) -> str | None:
        """One member or more, up to and with the last ending. None if there can be no member.

        If `ordered`, no key comes before a required one that the schema lists earlier. An optional
        key that was passed over can still follow, so no order loses one.
        """
        if not (self.listed or self.unlisted) or not self.span[1]:
            return None
        least, most = (bound - len(self.required) for bound in self.span)
        counts = least > (0 if self.required else 1) or most < math.inf
        if not self.listed and not counts:
            more = either(f"{form} {ending.more}" for form, ending in self.unlisted)
            return f"{more}* {either(f'{form} {ending.last}' for form, ending in self.unlisted)}"
        bits = _COUNT_FROM if counts else _BITS
        if len(self.listed if ordered else self.required) > bits:
            lark.loose.update(["the number of properties"] * counts)
            lark.loose.update(["dependentRequired"] * bool(self.needs))
            return self._by_position(lark)
        return self._by_bits(lark, bits, (least, most) if counts else None, ordered=ordered)

    def _by_bits(
        self, lark: Lark, bits: int, span: tuple[float, float] | None, *, ordered: bool
    ) -> str:
        required = dict.fromkeys(self.required)
        keys = sorted(self.listed, key=lambda key: key not in required)
        # Optional keys beyond the bits may come twice, and then their last value counts.
        bit_of = {key: bit for bit, key in enumerate(keys[:bits])}
        complete = _ones(0, len(required))
        endless = self.unlisted or len(keys) > bits
        spare = _ALWAYS if endless else _not(_ones(len(required), len(keys)))
        done, fits = [complete], _ALWAYS
        if span is not None:
            done.append(f"ge({_COUNT}, {min(max(span[0], 0), _MOST_COUNTED)})")
            fits = f"lt({_COUNT}, {span[1]})" if span[1] < _MOST_COUNTED else _ALWAYS
        for key, other in self.needs:
            if key in bit_of and other in bit_of and fits == _ALWAYS:
                done.append(f"or(bit_clear({bit_of[key]}), bit_set({bit_of[other]}))")
            else:
                lark.loose.add("dependentRequired")
        room = f"or({_not(complete)}, {_all([spare, fits])})"
        states = _States(lark, room, _all(done))
        first: list[str] = []
        optional = [] if span is not None else first
        earlier = 0
        for key, forms in self.listed.items():
            turn = _ones(0, earlier) if ordered else _ALWAYS
            earlier += key in required
            state = f"set_bit({bit_of[key]})" if key in bit_of else "_"
            unused = f"bit_clear({bit_of[key]})" if key in bit_of else _ALWAYS
            choices = first if key in required else optional
            choices += states.choices(forms, state, _all([unused, turn]))
        optional += states.choices(self.unlisted, "_", complete if ordered else _ALWAYS)
        if span is not None and optional:
            first.append(_when(f"{lark.parametric(optional)}::incr({_COUNT})", fits))
        return states.start(first)

    def _by_position(self, lark: Lark) -> str:
        """Too many keys for a bit each: the parameter is a position, so the order is fixed."""
        required = set(self.required)
        last = max((n + 1 for n, key in enumerate(self.listed) if key in required), default=0)
        room = _ALWAYS if self.unlisted else f"lt(_, {len(self.listed)})"
        states = _States(lark, room, f"ge(_, {last})")
        first = states.choices(self.unlisted, "_", f"ge(_, {last})")
        earliest = 0
        for place, (key, forms) in enumerate(self.listed.items()):
            turn = f"and(ge(_, {earliest}), le(_, {place}))"
            first += states.choices(forms, hex(place + 1), turn)
            earliest = place + 1 if key in required else earliest
        return states.start(first)


class _States:
    """The rule before a member and those after one, which hand the parameter to each other."""

    def __init__(self, lark: Lark, room: str, done: str) -> None:
        self._lark, self._room, self._done = lark, room, done
        self._before = lark.reserve()
        self._after: dict[Ending, str] = {}

    def choices(self, forms: Forms, state: str, condition: str) -> list[str]:
        return [_when(f"{form} {self._rule(ending)}::{state}", condition) for form, ending in forms]

    def start(self, choices: list[str]) -> str:
        return f"{self._lark.parametric(choices, self._before)}::0x0"

    def _rule(self, ending: Ending) -> str:
        if ending not in self._after:
            room, done, on = self._room, self._done, f"{self._before}::_"
            choices = [_when(f"{ending.more} {on}", room), _when(ending.last, done)]
            if ending.only_more and ending.only_last:
                choices = [
                    _when(f"{ending.more} {on}", _all([room, done])),
                    _when(ending.last, _all([room, done])),
                    _when(f"{ending.only_more} {on}", _all([room, _not(done)])),
                    _when(ending.only_last, _all([_not(room), done])),
                ]
            self._after[ending] = self._lark.parametric(choices)
        return self._after[ending]


def _when(choice: str, condition: str) -> str:
    return choice if condition == _ALWAYS else f"{choice} %if {condition}"


def _ones(start: int, end: int) -> str:
    return f"is_ones([{start}:{end}])" if start < end else _ALWAYS


def _not(condition: str) -> str:
    return _NEVER if condition == _ALWAYS else f"not({condition})"


def _all(conditions: Iterable[str]) -> str:
    kept = [condition for condition in dict.fromkeys(conditions) if condition != _ALWAYS]
    if len(kept) < 2:
        return kept[0] if kept else _ALWAYS
    # In halves, since llguidance limits how deep a condition may be.
    return f"and({_all(kept[: len(kept) // 2])}, {_all(kept[len(kept) // 2 :])})"
