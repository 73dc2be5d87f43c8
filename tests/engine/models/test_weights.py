"""Filling the decoder from checkpoints, and replacing its weights in place."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from inproc_llm import InvalidRequestError, ModelLoadError
from inproc_llm.engine.models.decoder import build_decoder
from inproc_llm.engine.ops import Ops
from tests.families import random_family, rewrite, round_to_int8, save_family, save_mxfp4
from tests.tiny import assert_greedy_matches, random_model, random_prompt

GREEDY = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0}
EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"
BLOCKS = "model.layers.1.mlp.experts.down_proj_blocks"


def empty_weights(config):
    return build_decoder(config, Ops(torch.device("cpu"), torch.float32)).weights


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_a_state_dict_replaces_the_weights_under_a_recorded_step(
    model_type, quantize, tmp_path, make_llm
):
    save_family(tmp_path, model_type)
    llm, prompt = make_llm(tmp_path, quantize=quantize), random_prompt(20)
    llm.sync.generate(prompt, **GREEDY)
    trained = random_family(model_type, seed=1)
    llm.sync.update_weights(dict(trained.named_parameters()))
    if quantize:
        round_to_int8(trained)
    assert_greedy_matches(trained, llm.sync.generate(prompt, **GREEDY))


def test_expanded_experts_are_packed_again_without_loss(tmp_path, make_llm):
    oracle = save_mxfp4(tmp_path)
    llm = make_llm(tmp_path)
    oracle.model.layers[0].mlp.experts.gate_up_proj.data.mul_(-2)
    llm.sync.update_weights(oracle.state_dict())
    assert_greedy_matches(oracle, llm.sync.generate(random_prompt(20), **GREEDY))


def test_a_fine_tune_whose_config_still_says_mxfp4_is_not_rounded(tmp_path, make_llm):
    oracle = save_family(tmp_path, "gpt_oss", hidden_size=96, intermediate_size=64)
    stale = {"quantization_config": {"quant_method": "mxfp4"}}
    rewrite(tmp_path, oracle.state_dict(), lambda config: config | stale)
    assert_greedy_matches(oracle, make_llm(tmp_path).sync.generate(random_prompt(20), **GREEDY))


def test_a_missing_expert_is_named(tmp_path):
    oracle = save_family(tmp_path, "qwen3_moe")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[EXPERT]
    with pytest.raises(ModelLoadError, match=f"1 of .* missing, such as {EXPERT}"):
        empty_weights(oracle.config).fill(tensors, "tiny")


def test_packed_blocks_must_be_bytes(tmp_path):
    save_mxfp4(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[BLOCKS] = tensors[BLOCKS].float()
    with pytest.raises(ModelLoadError, match=f"{BLOCKS} holds torch.float32"):
        empty_weights(AutoConfig.from_pretrained(tmp_path)).fill(tensors, "tiny")


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"model.nrom.weight": torch.ones(72)}, "no weight named 'model.nrom.weight'"),
        ({"model.norm.weight": torch.ones(71)}, r"\(71,\), but the model's is \(72,\)"),
        ({"model.norm.weight": [1.0] * 72}, "is a list"),
        ({"model.norm.weight": torch.ones(72, device="meta")}, "meta device"),
        ({"model.norm.weight": torch.ones(72, dtype=torch.int8)}, "holds torch.int8"),
        ({"model.norm.weight": torch.ones(72).to(torch.float8_e4m3fn)}, "holds torch.float8"),
        (
            {"lm_head.weight": torch.ones(275, 72), "embed_tokens.weight": torch.zeros(275, 72)},
            "this model ties them",
        ),
    ],
)
def test_an_update_that_does_not_fit_is_refused(update, message):
    weights = empty_weights(random_model(tie_word_embeddings=True).config)
    with pytest.raises(InvalidRequestError, match=message):
        weights.check_update(update)
