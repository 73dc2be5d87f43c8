"""A checkpoint with no language-model head loads without one, or is refused as what it is."""

from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig

from inproc_llm import LLM, ModelLoadError, UnsupportedModelError
from inproc_llm.engine.loader.load import load_model
from inproc_llm.settings import Settings
from tests.engine.loader.test_load import edit
from tests.families import CONFIGS, rewrite, save_multimodal
from tests.quantized import SIZES, save_quantized
from tests.tiny import SMALL, byte_tokenizer, random_prompt
from tests.transformers_families import CHECKPOINTS

PROMPT = random_prompt(21)


def save(folder, auto_class, model_type="qwen3", **config):
    config = AutoConfig.for_model(model_type, **SMALL | CONFIGS.get(model_type, {}) | config)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, auto_class).from_config(config).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("model_type", "task", "kind"),
    [
        ("llama", "TokenClassification", "a token classifier"),
        ("qwen3", "QuestionAnswering", "marks answers"),
    ],
)
def test_another_head_is_named(tmp_path, model_type, task, kind, tied):
    model = save(tmp_path, f"AutoModelFor{task}", model_type, tie_word_embeddings=tied)
    for source in (tmp_path, model):
        with pytest.raises(UnsupportedModelError, match=f"{kind}.*AutoModelFor{task}"):
            LLM(source, tokenizer=byte_tokenizer())


def scores(llm):
    (hidden,) = llm.sync.embed([PROMPT], pooling="last", normalize=False)
    return torch.nn.functional.linear(hidden, *llm._runtime.info.score_head)


@torch.no_grad()
def expected_scores(model):
    return model(torch.tensor([PROMPT]), use_cache=False).logits[0]


@pytest.mark.parametrize(
    ("model_type", "tied"),
    [("qwen3", True), ("qwen3", False), ("qwen3_moe", False), ("gpt2", True), ("phi", False)],
)
def test_a_sequence_classifier_loads_with_its_head(tmp_path, make_llm, model_type, tied, caplog):
    model = save(
        tmp_path,
        "AutoModelForSequenceClassification",
        model_type,
        tie_word_embeddings=tied,
        num_labels=3,
    )
    for source in (tmp_path, model):
        llm = make_llm(source, tokenizer=byte_tokenizer())
        assert not llm._runtime.info.generates
        torch.testing.assert_close(scores(llm), expected_scores(model), atol=1e-4, rtol=0)
    assert "unused" not in caplog.text
    before = llm._runtime.engine.weights_id
    model.score.weight.data.mul_(-2)
    llm.sync.update_weights(model.state_dict())
    assert llm._runtime.engine.weights_id != before
    torch.testing.assert_close(scores(llm), expected_scores(model), atol=1e-4, rtol=0)


def test_a_quantised_classifier(tmp_path, make_llm):
    model = save(tmp_path, "AutoModelForSequenceClassification", num_labels=32, **SIZES)
    oracle = save_quantized(
        tmp_path, lambda module: None if "embed" in module else "nf4", model=model
    )
    torch.testing.assert_close(
        scores(make_llm(tmp_path)), expected_scores(oracle), atol=1e-3, rtol=0
    )


def test_a_classifier_is_known_by_its_tensors_too(tmp_path):
    save(tmp_path, "AutoModelForSequenceClassification", tie_word_embeddings=True)
    edit(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    tensors, bias = load_file(tmp_path / "model.safetensors"), torch.tensor([0.5, -1.0])
    rewrite(tmp_path, tensors | {"score.bias": bias}, lambda old: old)
    info = load_model(tmp_path, Settings()).info
    assert not info.generates
    assert info.score_head.weight.equal(load_file(tmp_path / "model.safetensors")["score.weight"])
    assert info.score_head.bias.equal(bias)


@pytest.mark.parametrize(
    ("head", "error", "message"),
    [
        ({}, ModelLoadError, r"score\.weight is missing"),
        ({"score.weight": torch.ones(2, 5)}, ModelLoadError, "the hidden size is 72"),
        ({"score.0.weight": torch.ones(2, 72)}, UnsupportedModelError, "not one linear layer"),
    ],
)
def test_a_score_head_that_does_not_fit(tmp_path, head, error, message):
    save(tmp_path, "AutoModelForSequenceClassification")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["score.weight"]
    rewrite(tmp_path, tensors | head, lambda old: old)
    with pytest.raises(error, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "tied"), [("qwen3", False), ("qwen3", True), ("phi", False), ("mixtral", False)]
)
def test_a_bare_decoder_embeds(tmp_path, make_llm, model_type, tied):
    model = save(tmp_path, "AutoModel", model_type, tie_word_embeddings=tied)
    expected = model(torch.tensor([PROMPT])).last_hidden_state[:, -1].detach()
    for source in (tmp_path, model):
        llm = make_llm(source, tokenizer=byte_tokenizer())
        info = llm._runtime.info
        assert (info.generates, info.score_head) == (tied, None)
        found = llm.sync.embed([PROMPT], pooling="last", normalize=False)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("save_whole", "model_type"),
    [
        (partial(save_multimodal, model_type="qwen3_5"), "qwen3_5"),
        (CHECKPOINTS["gemma3-published"], "gemma3"),
    ],
)
def test_the_decoder_of_a_model_that_sees_images(tmp_path, make_llm, save_whole, model_type):
    save_whole(tmp_path)
    whole = AutoConfig.from_pretrained(tmp_path)
    whole.tie_word_embeddings = whole.text_config.tie_word_embeddings = False
    if model_type == "qwen3_5":
        whole.vision_config.update(
            {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 72}
        )
    model = transformers.AutoModel.from_config(whole).eval()
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([PROMPT])).last_hidden_state[:, -1].detach()
    for source in (tmp_path, model):
        llm = make_llm(source, tokenizer=byte_tokenizer())
        assert not llm._runtime.info.generates
        found = llm.sync.embed([PROMPT], pooling="last", normalize=False)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bert", {"architectures": ["BertModel"]}),
        ("bert", {"architectures": ["BertForSequenceClassification"]}),
        ("xlm-roberta", {}),
        ("mpnet", {}),
        ("modernbert", {}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("qwen3", {"is_causal": False}),
    ],
)
def test_an_encoder_is_refused_from_its_config_with_what_runs_it(tmp_path, model_type, config):
    AutoConfig.for_model(model_type, **config).save_pretrained(tmp_path)
    with pytest.raises(UnsupportedModelError, match=r"is an encoder.*sentence-transformers"):
        LLM(tmp_path)
