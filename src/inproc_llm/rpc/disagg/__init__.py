"""Disaggregated serving: one worker runs a prompt, and another decodes from its KV cache."""
