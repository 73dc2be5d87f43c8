"""Triton kernels, each behind a function with the signature of its reference operation.

No function reads a tensor on the host, and a launch depends on shapes alone, so all can be
captured. A model's sizes are compile-time constants and row counts are not, so a new batch size
compiles nothing but one of a few tilings, all of which are tried at load. Offsets that can pass
2**31 are 64-bit.

Triton compiles a kernel's annotations, so only its constants have them.
"""

from .cache import copy_entries, map_slots
from .conv import causal_conv
from .delta import delta_rule
from .draft_log import count_drafts, log_drafts
from .gather import gather_columns, read_rows
from .heads import prepare_context, prepare_pass, prepare_picks, spread_logits
from .images import mrope_cos_sin, place_rows
from .logits import edit_logits, logprobs
from .lora import lora_add
from .matmul import gated_linear, linear
from .moe import fused_moe
from .paged_attention import attention
from .request_table import append_drafts, fill_rows, prepare_inputs, scatter, verify
from .rotary import rotate_and_cache
from .rowwise import add_rms_norm, gated_rms_norm, sigmoid_gate, silu_and_mul
from .sampling import sample

__all__ = [
    "add_rms_norm",
    "append_drafts",
    "attention",
    "causal_conv",
    "copy_entries",
    "count_drafts",
    "delta_rule",
    "edit_logits",
    "fill_rows",
    "fused_moe",
    "gated_linear",
    "gated_rms_norm",
    "gather_columns",
    "linear",
    "log_drafts",
    "logprobs",
    "lora_add",
    "map_slots",
    "mrope_cos_sin",
    "place_rows",
    "prepare_context",
    "prepare_inputs",
    "prepare_pass",
    "prepare_picks",
    "read_rows",
    "rotate_and_cache",
    "sample",
    "scatter",
    "sigmoid_gate",
    "silu_and_mul",
    "spread_logits",
    "verify",
]
