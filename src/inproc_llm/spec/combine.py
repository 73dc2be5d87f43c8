"""Makes one draft of two, from sources that err independently."""

from __future__ import annotations

from itertools import accumulate
from operator import mul

from .base import Draft

# No guess is quite certain, which also keeps two that differ from dividing by zero.
_SUREST = 0.999


def combine(first: Draft, second: Draft) -> Draft:
    """A token on which they agree is likelier than either thinks. Where they part, each is less so.

    From there on the result is the draft from which more is expected.
    """
    chances = _chances(first), _chances(second)
    for place, (ours, theirs) in enumerate(zip(first.tokens, second.tokens, strict=False)):
        one, other = chances[0][place], chances[1][place]
        if ours != theirs:
            chances[0][place] = one * (1 - other) / (1 - one * other)
            chances[1][place] = other * (1 - one) / (1 - one * other)
            break
        chances[0][place] = chances[1][place] = 1 - (1 - one) * (1 - other)
    drafts = (
        Draft(draft.tokens, list(accumulate(own, mul)))
        for draft, own in zip((first, second), chances, strict=True)
    )
    return max(drafts, key=lambda draft: sum(draft.accept_probs))


def _chances(draft: Draft) -> list[float]:
    """Of each token, if those before it are right."""
    probs = draft.accept_probs
    pairs = zip([1.0, *probs], probs, strict=False)
    return [min(prob / before, _SUREST) if before else 0.0 for before, prob in pairs]
