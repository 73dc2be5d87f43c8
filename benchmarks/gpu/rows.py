"""Names of the figures that the summary computes with."""

BANDWIDTH_ROW = "copy bandwidth, read and written (GB/s)"
READ_ROW = "weights read for a token (GB)"
START_ROW = "first token after process start (s)"
COLD_START_ROW = "first token with no kernel compiled yet (s)"
BATCH_ROW = "batch (tokens/s)"
SECOND_BATCH_ROW = "batch, the second time (tokens/s)"
SAMPLED_ROW = "single, with Qwen's default sampling (tokens/s)"
PEAK_ROW = "peak device memory, with the CUDA context (GB)"
CUT_BATCH_ROW = "batch, cut off (tokens/s)"


BATCH_SIZES = (1, 256)
EAGLE3, DFLASH = "EAGLE-3 with 3 drafts", "DFlash with 15 drafts"


def option_row(option: str, count: int) -> str:
    return f"{option}, {count} at once (% of the plain speed)"


def prefill_row(tokens: int) -> str:
    return f"prefill of {tokens:,} (tokens/s)"


def decode_row(count: int, prompt_tokens: int) -> str:
    return f"{count} at once, after {prompt_tokens:,} tokens (tokens/s)"


def draft_cost_row(drafter: str) -> str:
    return f"{drafter}: a step's time (% of a plain step's)"


def adapter_row(count: int) -> str:
    return f"adapters of rank 16, {count} at once (% of the base's speed)"
