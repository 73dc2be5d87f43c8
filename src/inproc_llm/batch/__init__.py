"""Calls that take many inputs: pacing, progress, checkpoints, scores and embeddings."""
