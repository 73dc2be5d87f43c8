"""A transformers model that is already in memory."""

import pytest
import torch
from transformers import GPTQConfig, LlamaForCausalLM, LlamaModel

from inproc_llm import LLM, InvalidRequestError, ModelLoadError, UnsupportedModelError
from inproc_llm.engine.loader.load import load_model
from inproc_llm.engine.models.decoder import Decoder
from inproc_llm.engine.models.transformers_backend import TransformersModel
from inproc_llm.settings import Settings
from tests.engine.loader.test_load import GREEDY, assert_serves
from tests.engine.models import test_decoder
from tests.tiny import byte_tokenizer, random_model, random_prompt, save_tiny
from tests.transformers_families import CHECKPOINTS

MODELS = {
    "llama": (save_tiny, Decoder),
    "qwen3_moe": (test_decoder.CHECKPOINTS["qwen3_moe"], Decoder),
    **{
        name: (CHECKPOINTS[name], TransformersModel)
        for name in ("gpt2", "mixtral", "gemma3-published")
    },
}


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.mark.parametrize("name", MODELS)
def test_the_engine_takes_a_private_copy(name, tokenizer, tmp_path, make_llm):
    save, path = MODELS[name]
    model, prompt = save(tmp_path), random_prompt(20)
    config = model.config.to_dict()
    loaded = load_model(model, Settings(tokenizer=tokenizer))
    assert isinstance(loaded.model, path)
    llm = make_llm(model.train(), tokenizer=tokenizer)
    assert model.training
    assert (model.config.to_dict(), model.config._attn_implementation) == (config, "eager")
    assert_serves(llm, model.eval())
    before = llm.sync.generate(prompt, **GREEDY)
    for parameter in model.parameters():
        parameter.data.copy_(parameter.data.flip(0))
    assert llm.sync.generate(prompt, **GREEDY).token_ids == before.token_ids
    llm.sync.update_weights(model.state_dict())
    assert_serves(llm, model)


def test_its_dtype_defaults_and_identity_carry_over(tokenizer, tmp_path):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    settings = Settings(tokenizer=tokenizer)
    digests = load_model(tmp_path, settings).info.weight_digests
    assert load_model(model, settings).info.weight_digests == digests
    assert digests.keys() == dict(model.named_parameters()).keys()
    model.generation_config.update(do_sample=True, top_k=7, eos_token_id=[3])
    loaded = load_model(model.bfloat16(), settings)
    assert loaded.model.ops.dtype == torch.bfloat16
    assert loaded.info.sampling_defaults == {"temperature": 1.0, "top_k": 7}
    assert 3 in loaded.info.end_token_ids
    assert loaded.info.weight_digests != digests


class Sharper(LlamaForCausalLM):
    def forward(self, *args, **keywords):
        output = super().forward(*args, **keywords)
        output.logits = output.logits * 2
        return output


class Bare(LlamaModel):
    pass


def test_a_subclass_runs_its_own_code(tokenizer, make_llm):
    plain = random_model()
    model = Sharper(plain.config).eval()
    model.load_state_dict(plain.state_dict())
    assert_serves(make_llm(model, tokenizer=tokenizer), model)


def test_hooks_are_not_dropped_silently(tokenizer, make_llm, caplog):
    model = random_model()
    model(torch.tensor([[1]]), output_hidden_states=True)  # Installs transformers' own.
    make_llm(model, tokenizer=tokenizer)
    assert "hooks" not in caplog.text
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output * 2)
    make_llm(model, tokenizer=tokenizer)
    assert "hooks on LlamaForCausalLM are not copied" in caplog.text


def with_attribute(part, name, value):
    def change(model):
        setattr(model if part is None else getattr(model, part), name, value)
        return model

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.nn.DataParallel, "DataParallel is not a transformers model"),
        (lambda model: Bare(model.config), "no language-model head"),
        (with_attribute(None, "value_head", torch.nn.Linear(2, 1)), "such as value_head"),
        (with_attribute("config", "quantization_config", GPTQConfig(4)), "quantised with GPTQ"),
    ],
)
def test_what_cannot_be_copied_is_refused(change, message, tokenizer):
    with pytest.raises(UnsupportedModelError, match=message):
        LLM(change(random_model()), tokenizer=tokenizer)


def test_it_needs_a_tokenizer_and_its_weights(tokenizer):
    with pytest.raises(InvalidRequestError, match="pass `tokenizer=`"):
        LLM(random_model())
    with pytest.raises(InvalidRequestError, match="revision is for hub ids"):
        LLM(random_model(), tokenizer=tokenizer, revision="main")
    with pytest.raises(ModelLoadError, match="offloaded or was never loaded"):
        LLM(random_model().to("meta"), tokenizer=tokenizer)
