"""A checkpoint that is no causal language model is refused as what it is."""

import pytest
import transformers
from transformers import AutoConfig

from inproc_llm import LLM, ModelLoadError, UnsupportedModelError
from tests.engine.loader.test_load import edit
from tests.tiny import SMALL, byte_tokenizer


def save(folder, auto_class, model_type="qwen3", **config):
    model = getattr(transformers, auto_class).from_config(
        AutoConfig.for_model(model_type, **{**SMALL, **config})
    )
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("model_type", "task", "kind"),
    [
        ("qwen3", "SequenceClassification", "a sequence classifier"),
        ("gpt2", "SequenceClassification", "a sequence classifier"),
        ("llama", "TokenClassification", "a token classifier"),
        ("qwen3", "QuestionAnswering", "marks answers"),
    ],
)
def test_another_head_is_named(tmp_path, model_type, task, kind, tied):
    model = save(tmp_path, f"AutoModelFor{task}", model_type, tie_word_embeddings=tied)
    for source in (tmp_path, model):
        with pytest.raises(UnsupportedModelError, match=f"{kind}.*AutoModelFor{task}"):
            LLM(source, tokenizer=byte_tokenizer())


def test_a_classifier_is_known_by_its_tensors_too(tmp_path):
    save(tmp_path, "AutoModelForSequenceClassification", tie_word_embeddings=True)
    edit(tmp_path / "config.json", architectures=["Qwen3ForCausalLM"])
    with pytest.raises(UnsupportedModelError, match=r"sequence classifier \(it has score\.weight"):
        LLM(tmp_path)


def test_a_bare_decoder_is_told_that_it_has_no_head(tmp_path):
    save(tmp_path, "AutoModel")
    with pytest.raises(ModelLoadError, match="has no language-model head"):
        LLM(tmp_path)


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
