"""`update_weights` with the state dicts of real PEFT models, merged and not."""

import copy

import peft
import pytest
import torch

from inproc_llm import InvalidRequestError
from tests.engine.loader.test_load import assert_serves
from tests.families import save_family
from tests.tiny import byte_tokenizer, random_model, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NOT_MERGED = r"lora_.*nothing was updated.*load_lora.*merge_adapter"
KINDS = {
    "all layers": {"target_modules": "all-linear"},
    "one layer": {"target_modules": r".*1\.self_attn\.v_proj", "r": 1},
    "patterns": {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 1}},
    "dora": {"use_dora": True},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "a whole head": {"modules_to_save": ["lm_head"]},
}


def with_adapter(base, **config):
    return peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**config))


def train(model, size=0.05, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def update_merged(llm, model):
    model.merge_adapter()
    llm.sync.update_weights(model.state_dict())
    model.unmerge_adapter()


def assert_refused(llm, state_dict, message=NOT_MERGED):
    before = llm._runtime.engine.weights_id
    with pytest.raises(InvalidRequestError, match=message):
        llm.sync.update_weights(state_dict)
    assert llm._runtime.engine.weights_id == before


@pytest.mark.parametrize("config", KINDS.values(), ids=KINDS)
def test_a_merged_state_dict_is_taken_and_an_unmerged_one_refused(tiny_llm, tiny_oracle, config):
    model = with_adapter(tiny_oracle, **config)
    tiny_llm.sync.update_weights(model.state_dict())  # A new adapter adds nothing.
    for step in range(3):
        assert_refused(tiny_llm, train(model, seed=step).state_dict())
        update_merged(tiny_llm, model)
        assert_serves(tiny_llm, model)


def test_transposed_matrices_under_further_wrappers(make_llm, tmp_path):
    model = train(with_adapter(save_family(tmp_path, "gpt2"), fan_in_fan_out=True))
    llm, wrapped = make_llm(tmp_path), torch.nn.DataParallel(model)
    assert_refused(llm, wrapped.named_parameters())
    model.merge_adapter()
    llm.sync.update_weights(wrapped.named_parameters())
    assert_serves(llm, model)


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}], ids=["plain", "int8"])
def test_rounding_and_its_drift_fool_it_neither_way(make_llm, tiny_oracle, settings):
    llm = make_llm(**settings)
    model = with_adapter(copy.deepcopy(tiny_oracle).bfloat16(), target_modules="all-linear")
    for step in range(30):
        assert_refused(llm, train(model, 1e-4 if step < 20 else 3e-3, step).state_dict())
        update_merged(llm, model)
    assert llm._runtime.engine.num_weight_updates == 30


def test_half_a_merge_and_an_adapter_alone_are_refused(tiny_llm, tiny_oracle):
    model = train(with_adapter(tiny_oracle, target_modules="all-linear"))
    model.merge_adapter()
    model.base_model.model.model.layers[1].mlp.up_proj.unmerge()
    assert_refused(tiny_llm, model.state_dict())
    assert_refused(
        tiny_llm, peft.get_peft_model_state_dict(model), "without the weights.*load_lora"
    )


def test_an_llm_made_from_the_adapter_never_adds_it_twice(make_llm, tiny_oracle):
    model = train(with_adapter(tiny_oracle))
    llm = make_llm(model, tokenizer=byte_tokenizer())
    model.merge_adapter()
    assert_refused(llm, model.state_dict(), r"twice.*load_lora\('default'")
    llm.sync.unload_lora("default")
    llm.sync.update_weights(model.state_dict())
    assert_serves(llm, model)


def test_a_reference_adapter_may_stay_out_of_the_merge(tiny_llm, tiny_oracle):
    model = train(with_adapter(tiny_oracle))
    model.add_adapter("ref", peft.LoraConfig(init_lora_weights=False))
    update_merged(tiny_llm, model)
    assert_serves(tiny_llm, model)


def test_a_merge_into_another_base_needs_that_base_first(make_llm, tmp_path):
    save_tiny(tmp_path)
    llm, other = make_llm(tmp_path), random_model(seed=1)
    model = train(with_adapter(other))
    with pytest.raises(InvalidRequestError, match=r"another base.*leave out"):
        update_merged(llm, model)
    llm.sync.update_weights({k: v for k, v in model.state_dict().items() if "lora_" not in k})
    assert_serves(llm, model)
    llm.sync.update_weights(other.state_dict())
    llm.sync.update_weights(model.state_dict())
    assert_serves(llm, model)
