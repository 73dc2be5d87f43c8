"""Weights as training wrappers name them, in folders and in `update_weights`."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from inproc_llm import LLM, InvalidRequestError, ModelLoadError
from tests.engine.loader.test_load import assert_serves, edit_tensors
from tests.tiny import random_model, save_tiny
from tests.transformers_families import CHECKPOINTS


def as_peft(name):
    name = name.replace("q_proj.", "q_proj.base_layer.")
    return "base_model.model." + name.replace("lm_head.", "lm_head.modules_to_save.default.")


RENAMINGS = {
    "compile": lambda name: f"_orig_mod.{name}",
    "compiled layers": lambda name: name.replace(".self_attn.", "._orig_mod.self_attn."),
    "ddp": lambda name: f"module.{name}",
    "peft": as_peft,
    "all": lambda name: f"module._orig_mod.{as_peft(name)}",
}


@pytest.mark.parametrize("family", ["llama", "granite"])
@pytest.mark.parametrize("rename", RENAMINGS.values(), ids=RENAMINGS)
def test_prefixed_names_load_and_update(tmp_path, make_llm, rename, family):
    oracle, newer = save_tiny(tmp_path, family), random_model(family, seed=1)
    plain_id = make_llm(tmp_path)._runtime.engine.weights_id
    edit_tensors(tmp_path, lambda old: {rename(name): value for name, value in old.items()})
    llm = make_llm(tmp_path)
    assert_serves(llm, oracle)
    assert llm._runtime.engine.weights_id == plain_id
    llm.sync.update_weights({rename(name): value for name, value in newer.state_dict().items()})
    assert_serves(llm, newer)


@pytest.mark.parametrize("tied", [True, False])
def test_the_named_parameters_of_real_wrappers(tmp_path, make_llm, tied):
    save_tiny(tmp_path, tie_word_embeddings=tied)
    llm, newer = make_llm(tmp_path), random_model(seed=1, tie_word_embeddings=tied)
    newer.model.layers[0] = checkpoint_wrapper(newer.model.layers[0])
    llm.sync.update_weights(torch.nn.DataParallel(newer).named_parameters())
    assert_serves(llm, random_model(seed=1, tie_word_embeddings=tied))
    with pytest.raises(InvalidRequestError, match="named_parameters"):
        llm.sync.update_weights(newer.parameters())


def test_an_adapters_own_tensors_are_never_dropped(tmp_path, make_llm):
    oracle = save_tiny(tmp_path)
    llm = make_llm(tmp_path)
    adapter = {
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight": torch.ones(2)
    }
    with pytest.raises(InvalidRequestError, match=r"lora_A.*merge_adapter"):
        llm.sync.update_weights({as_peft(k): v for k, v in oracle.state_dict().items()} | adapter)
    edit_tensors(tmp_path, lambda old: {as_peft(k): v for k, v in old.items()} | adapter)
    with pytest.raises(ModelLoadError, match=r"lora_A.*merge_and_unload"):
        LLM(tmp_path)


def test_a_model_that_skips_its_vision_tower_skips_no_whole_update(tmp_path, make_llm):
    oracle = CHECKPOINTS["gemma3-published"](tmp_path)
    llm = make_llm(tmp_path)
    oracle.model.language_model.norm.weight.data.neg_()
    with pytest.raises(InvalidRequestError, match=r"no weight named 'policy\."):
        llm.sync.update_weights(oracle.named_parameters(prefix="policy"))
    llm.sync.update_weights(oracle.named_parameters(prefix="module"))
    assert_serves(llm, oracle)
