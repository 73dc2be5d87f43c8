/* Every kernel, compiled once for each instruction set.
 *
 * They are batch-invariant: each output is summed in one fixed order, whatever the rows beside it,
 * the threads or the pages. That needs -ffp-contract=off, so that only `fused` fuses. */
#include "vector.h"

#include "square.h"
#include "tile.h"

#include "codes.h"
#include "rounding.h"
#include "scales.h"

#include "quantized.h"

#include "attention.h"
#include "linear.h"
#include "request_table.h"
#include "rowwise.h"
#include "sampling.h"

#include "sequences.h"

#include "cache.h"
#include "delta.h"
#include "draft_log.h"
#include "experts.h"
#include "gates.h"
#include "heads.h"
#include "logits.h"
#include "packing.h"
#include "lora.h"
#include "rotary.h"

const Kernel KERNELS[] = {
    {"pack_matrix", "PPqqqq", pack_matrix},
    {"pack_pieces", "PPqqq" "qqqq", pack_pieces},
    {"embed", "PP" "PPPqqqq", embed},
    {"linear", "PP" "PPPqqqq", linear},
    {"fused_moe", "PPP" "PPPqqqq" "PPPqqqq" "qqqdd", fused_moe},
    {"lora_add", "PPPPPPP" "qqqqqqq" "qqqqqq", lora_add},
    {"add_rms_norm", "PPPPPddq", add_rms_norm},
    {"silu_and_mul", "PPq", silu_and_mul},
    {"sigmoid_gate", "PPPPqq", sigmoid_gate},
    {"gated_rms_norm", "PPPPddqq", gated_rms_norm},
    {"causal_conv", "PPPP" "PPPqqPPqq" "qq", causal_conv},
    {"delta_rule", "PPPPPP" "PPPqqPPqq" "qqqq", delta_rule},
    {"count_drafts", "PPPq" "Pq", count_drafts},
    {"log_drafts", "PPP" "PPPqqPPqq" "qq", log_drafts},
    {"gather_rows", "PPPqq", gather_rows},
    {"place_rows", "PPPPqq", place_vectors},
    {"gather_columns", "PPPqq", gather_columns},
    {"rope_cos_sin", "PPPPPdq", rope_cos_sin},
    {"rotate_and_cache", "PPPPq" "Pdd" "Pdd" "Pqqqqq", rotate_and_cache},
    {"attention", "PPPPPPPPqqqqdd" "Pqqqqq", attention},
    {"copy_entries", "Pq" "Pq" "Pqq", copy_entries},
    {"map_slots", "PPPPPqqq", map_slots},
    {"scatter", "Pq" "Pqq", scatter},
    {"fill_rows", "Pq" "Pqq", fill_rows},
    {"prepare_inputs", "PPPPPP" "Pq" "Pqq" "PPqq", prepare_inputs},
    {"verify", "PP" "Pq" "Pqq" "Pqq", verify},
    {"append_drafts", "PPP" "Pqq" "PPqq", append_drafts},
    {"edit_logits", "PPPq" "Pqq" "Pqq" "Pqq" "P", edit_logits},
    {"sample", "PPPPq", sample},
    {"logprobs", "PPPPPPPqq", logprobs},
    {"copy_columns", "PPqqq", copy_columns},
    {"spread_logits", "PPPPqq", spread_logits},
    {"prepare_context", "PPP" "P" "Pq" "Pq" "Pqq" "P", prepare_context},
    {"prepare_pass", "PPPPPPP" "Pq" "Pqq" "Pqqq", prepare_pass},
    {"prepare_picks", "PPPP" "Pq" "Pqq" "qq", prepare_picks},
    {NULL, NULL, NULL},
};
