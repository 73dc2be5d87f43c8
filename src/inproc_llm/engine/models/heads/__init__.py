"""Trained heads, which draft tokens from a target's hidden states."""
