"""Bounds on one request, far above real use, so that nonsense is refused quickly."""

MAX_SAMPLES = 4096
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_TOP_LOGPROBS = 1024
MAX_LOGITS_PROCESSORS = 64
MAX_ITERATED = 50_000
