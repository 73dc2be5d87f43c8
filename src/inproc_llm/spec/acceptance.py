"""How often a source's guesses have come true."""

from __future__ import annotations

from collections.abc import Sequence

from .base import Draft

# A prior counts as this many observations, and each observation fades with those that follow.
_PRIOR_WEIGHT = 3.0
_KEPT = 0.97


class AcceptanceStats:
    """One source's record on one sample, for each kind of guess that the source tells apart.

    A guess is scored against the tokens that really follow, whether or not the model checked it.
    So a cheap source is measured for nothing even while its drafts go unused.
    """

    def __init__(self, priors: Sequence[float]) -> None:
        self.rates = list(priors)
        self.latest = Draft([], [])
        self._priors = priors
        self._hits = [0.0] * len(priors)
        self._trials = [0.0] * len(priors)
        self._kinds: list[int] = []
        self._start = 0

    def begin(self, tokens: Sequence[int]) -> list[tuple[int, bool]]:
        """Score the latest guess, and start an empty one after `tokens`.

        Returns the kind of each token that was scored, and whether it was right.
        """
        outcomes = []
        real = tokens[self._start : self._start + len(self._kinds)]
        for guessed, kind, token in zip(self.latest.tokens, self._kinds, real, strict=False):
            outcomes.append((kind, guessed == token))
            self.count(*outcomes[-1])
            if guessed != token:
                break
        self.latest, self._kinds, self._start = Draft([], []), [], len(tokens)
        return outcomes

    def add(self, token: int, kind: int) -> float:
        """Extend the guess, and return the chance that all of it is right."""
        tokens, accept_probs = self.latest
        chance = self.rates[kind] * (accept_probs[-1] if accept_probs else 1)
        tokens.append(token)
        accept_probs.append(chance)
        self._kinds.append(kind)
        return chance

    def count(self, kind: int, hit: bool) -> None:
        self._update(kind, self._hits[kind] * _KEPT + hit, self._trials[kind] * _KEPT + 1)

    def fade(self, kept: float = _KEPT) -> None:
        """Drift back to the priors, so that a source that is not asked gets another try."""
        for kind, (hits, trials) in enumerate(zip(self._hits, self._trials, strict=True)):
            self._update(kind, hits * kept, trials * kept)

    def _update(self, kind: int, hits: float, trials: float) -> None:
        self._hits[kind], self._trials[kind] = hits, trials
        self.rates[kind] = (hits + _PRIOR_WEIGHT * self._priors[kind]) / (trials + _PRIOR_WEIGHT)
