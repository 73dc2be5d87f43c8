"""Constraints: from a request's options to llguidance grammars, and from those to token masks."""
