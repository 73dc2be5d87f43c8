"""Runs a scheduled step on the device, from token ids to sampled tokens."""
