"""An `LLM` that is made from an adapter, and adapters that are refused."""

import copy
import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from inproc_llm import (
    LLM,
    DraftModel,
    InvalidRequestError,
    LLMError,
    ModelLoadError,
    UnsupportedModelError,
)
from tests.adapters import random_adapter, save_adapter, train
from tests.engine.loader.test_hub import NAME, hub  # noqa: F401
from tests.engine.loader.test_kinds import save as save_kind
from tests.engine.lora.test_lora_kinds import GREEDY
from tests.families import save_family, save_multimodal, save_mxfp4
from tests.gguf_files import tiny_gguf
from tests.quantized import save_quantized
from tests.tiny import VOCAB, assert_greedy_matches, byte_tokenizer, random_model, random_prompt
from tests.transformers_families import CHECKPOINTS

PROMPT = [*random_prompt(30), 257, 3, 258]
EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"],
    "alpha_pattern": {"experts.down_proj": 3},
}
# What an adapter changes that only merging can apply, and a name that its refusal gives.
MERGED = {
    "embedding": ({"target_modules": ["embed_tokens", "q_proj"]}, "embed_tokens"),
    "embedding-dora": ({"target_modules": ["embed_tokens"], "use_dora": True}, "embed_tokens"),
    "head": ({"target_modules": ["lm_head", "q_proj"]}, "lm_head"),
    "saved-head": ({"modules_to_save": ["lm_head"]}, "lm_head"),
    "saved-embedding": ({"modules_to_save": ["embed_tokens", "norm"]}, "embed_tokens"),
    "saved-tied": (
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        "(embed|lm_head)",
    ),
    "embedding-tied": (
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        "(embed|lm_head)",
    ),
    "tokens": ({"trainable_token_indices": [257, 3]}, "embed_tokens"),
    "biases": ({"bias": "all"}, "bias"),
}


@pytest.fixture(scope="module", params=["tied", pytest.param("untied", marks=pytest.mark.slow)])
def base(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_family(folder, "qwen2", tie_word_embeddings=request.param == "tied")


def check_folder_and_model(make_llm, folder, adapted):
    for llm in (make_llm(folder), make_llm(adapted, tokenizer=byte_tokenizer())):
        assert_greedy_matches(adapted, llm.sync.generate(PROMPT, **GREEDY))
    return llm


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_base_and_other_adapters_run_beside_its_own(
    make_llm, tiny_folder, tiny_oracle, tmp_path
):
    adapted = save_adapter(tmp_path, tiny_oracle, base=tiny_folder, use_dora=True)
    llm, other = check_folder_and_model(make_llm, tmp_path, adapted), random_adapter(tiny_oracle, 1)
    assert llm.loras == ["default"]
    llm.sync.load_lora("other", other)
    assert_greedy_matches(tiny_oracle, llm.sync.generate(PROMPT, lora=False, **GREEDY))
    assert_greedy_matches(other, llm.sync.generate(PROMPT, lora="other", **GREEDY))
    llm.sync.load_lora("default", train(adapted, seed=2))
    assert_greedy_matches(adapted, llm.sync.generate(PROMPT, **GREEDY))
    llm.sync.unload_lora("default")
    assert_greedy_matches(tiny_oracle, llm.sync.generate(PROMPT, **GREEDY))


@pytest.mark.parametrize("kind", MERGED)
def test_what_only_merging_applies(make_llm, base, tmp_path, kind):
    (folder, model), (config, name) = base, MERGED[kind]
    adapted = save_adapter(tmp_path, model, base=folder, **config)
    before = copy.deepcopy(adapted.state_dict())
    llm = check_folder_and_model(make_llm, tmp_path, adapted)
    torch.testing.assert_close(adapted.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(InvalidRequestError, match=f"lora=False.*{name}"):
        llm.sync.generate(PROMPT, lora=False)
    with pytest.raises(InvalidRequestError, match=f"another adapter.*{name}"):
        llm.sync.load_lora("other", random_adapter(model))
    with pytest.raises(InvalidRequestError, match=f"unload.*{name}"):
        llm.sync.unload_lora("default")
    with pytest.raises(InvalidRequestError, match=f"new weights.*{name}"):
        llm.sync.update_weights(model.state_dict())  # It would wipe out what was merged.
    with pytest.raises(UnsupportedModelError, match=f"{name}.*from the adapter itself"):
        make_llm(folder).sync.load_lora("a", tmp_path)


@pytest.mark.parametrize(
    ("save", "config"),
    [
        (lambda folder: save_family(folder, "qwen3_moe"), EXPERTS),
        (lambda folder: save_family(folder, "qwen3_moe", moe_intermediate_size=36), EXPERTS),
        (lambda folder: save_family(folder, "qwen3_moe"), {}),
        (lambda folder: save_multimodal(folder, "qwen3_5_moe"), EXPERTS),
        (lambda folder: save_family(folder, "gpt_oss", intermediate_size=72), EXPERTS),
        (CHECKPOINTS["mixtral"], EXPERTS),
        (CHECKPOINTS["mixtral"], {"target_modules": [], "target_parameters": ["mlp.gate.weight"]}),
        (CHECKPOINTS["gemma2"], {"target_modules": ["embed_tokens", "q_proj"]}),
        (CHECKPOINTS["gemma3-published"], {"modules_to_save": ["lm_head"]}),
    ],
    ids=["apart", "square", "all", "fused", "gpt-oss", "mixtral", "router", "scaled", "vision"],
)
def test_experts_and_other_families(make_llm, tmp_path, save, config):
    model = save(tmp_path / "base")
    adapted = save_adapter(tmp_path / "a", model, base=tmp_path / "base", **config)
    check_folder_and_model(make_llm, tmp_path / "a", adapted)


def test_experts_that_are_stored_quantised_are_refused(tmp_path):
    model = save_mxfp4(tmp_path / "base")
    save_adapter(tmp_path / "a", model, base=tmp_path / "base", **EXPERTS)
    with pytest.raises(UnsupportedModelError, match=r"experts\.\w+_proj.*quantised"):
        LLM(tmp_path / "a")


def test_a_head_that_is_tied_to_a_quantised_embedding_is_refused(tmp_path):
    base = tmp_path / "base.gguf"
    model = tiny_gguf(base, config={"tie_word_embeddings": True})
    save_adapter(tmp_path / "a", model, base=base, target_modules=["lm_head"])
    with pytest.raises(UnsupportedModelError, match=r"lm_head.*quantised"):
        LLM(tmp_path / "a")


@pytest.mark.slow
def test_a_live_qlora_model(make_llm, tmp_path):
    oracle = random_adapter(save_quantized(tmp_path / "nf4", "nf4"), modules_to_save=["lm_head"])
    oracle.save_pretrained(tmp_path / "a")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "nf4", device_map="cpu")
    live = PeftModel.from_pretrained(base, tmp_path / "a")
    llm = make_llm(live, tokenizer=byte_tokenizer(), backend="reference")
    assert "bitsandbytes" in llm._runtime.info.quantization
    assert_greedy_matches(oracle, llm.sync.generate(PROMPT, **GREEDY))


def test_a_base_that_cannot_be_copied_is_read_from_its_name(make_llm, tmp_path, caplog):
    adapted = random_adapter(save_quantized(tmp_path, "awq"))
    adapted.base_model.model.name_or_path = str(tmp_path)
    adapted.config.quantization_config = {"quant_method": "awq"}
    llm = make_llm(adapted, backend="reference", dtype="float32")
    assert "read again" in caplog.text
    assert_greedy_matches(adapted, llm.sync.generate(PROMPT, **GREEDY))


@pytest.mark.parametrize("weights", ["model", "model-00001-of-00001", "gptq_model-4bit-128g"])
def test_an_adapter_beside_a_whole_model_is_reported(make_llm, tmp_path, caplog, weights):
    model = save_family(tmp_path, "qwen3")
    (tmp_path / "model.safetensors").rename(tmp_path / f"{weights}.safetensors")
    adapted = save_adapter(tmp_path, model)
    llm = make_llm(tmp_path)
    assert "only the model is loaded" in caplog.text
    llm.sync.load_lora("a", tmp_path)
    assert_greedy_matches(model, llm.sync.generate(PROMPT, **GREEDY))
    assert_greedy_matches(adapted, llm.sync.generate(PROMPT, lora="a", **GREEDY))


def test_an_adapter_on_the_hub(hub, make_llm, tiny_llm, tiny_folder, tiny_oracle):  # noqa: F811
    shutil.rmtree(hub.folder)
    adapted = save_adapter(hub.folder, tiny_oracle, base=tiny_folder)
    tiny_llm.sync.load_lora("a", NAME)
    assert_greedy_matches(adapted, tiny_llm.sync.generate(PROMPT, lora="a", **GREEDY))
    hub.is_down = True
    assert_greedy_matches(adapted, make_llm(NAME).sync.generate(PROMPT, **GREEDY))


def test_added_tokens_and_their_tokenizer(make_llm, base, tmp_path):
    model, tokenizer = copy.deepcopy(base[1]), byte_tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(30)])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = save_adapter(tmp_path, model, base=base[0])
    tokenizer.save_pretrained(tmp_path)
    reply = make_llm(tmp_path).sync.generate("a<new29>b", **GREEDY)
    assert max(reply.prompt_token_ids) >= VOCAB
    assert_greedy_matches(adapted, reply)


def test_a_reward_models_adapter_on_a_language_model(make_llm, base, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(base[0], num_labels=3)
    adapted = save_adapter(tmp_path, model, base=base[0], task_type="SEQ_CLS")
    with torch.no_grad():
        expected = adapted(torch.tensor([PROMPT])).logits
    for llm in (make_llm(tmp_path), make_llm(adapted, tokenizer=byte_tokenizer())):
        torch.testing.assert_close(llm.sync.classify([PROMPT]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model_type", ["qwen3", "gpt2"])
def test_a_bare_decoders_adapter_and_weights(make_llm, tmp_path, model_type):
    def assert_embeds(llm, oracle, **options):
        expected = oracle(torch.tensor([PROMPT])).last_hidden_state[:, -1].detach()
        found = llm.sync.embed([PROMPT], normalize=False, **options)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)

    model = save_kind(tmp_path / "base", "AutoModel", model_type)
    adapted = save_adapter(tmp_path / "a", model, base=tmp_path / "base")
    llm, other = make_llm(tmp_path / "a"), random_adapter(model, seed=1)
    assert_embeds(llm, adapted)
    llm.sync.load_lora("other", other)
    assert_embeds(llm, other, lora="other")
    llm.sync.update_weights(train(model).state_dict())
    assert_embeds(llm, model, lora=False)


def test_an_initialisation_that_changes_the_base(
    make_llm, tiny_llm, tiny_folder, tiny_oracle, tmp_path
):
    adapted = save_adapter(tmp_path, tiny_oracle, base=tiny_folder, init_lora_weights="pissa")
    for refused in (lambda: LLM(tmp_path), lambda: tiny_llm.sync.load_lora("a", adapted)):
        with pytest.raises(UnsupportedModelError, match="pissa"):
            refused()
    llm = make_llm(adapted, tokenizer=byte_tokenizer())
    llm.sync.load_lora("default", train(adapted, seed=1))
    assert_greedy_matches(adapted, llm.sync.generate(PROMPT, **GREEDY))
    with pytest.raises(InvalidRequestError, match="pissa"):
        llm.sync.generate(PROMPT, lora=False)
    with pytest.raises(UnsupportedModelError, match="plain base"):
        llm.sync.load_lora("plain", random_adapter(tiny_oracle))
    llm.sync.load_lora("saved", tmp_path)
    for config in ({"r": 9}, {"target_modules": ["q_proj"]}):
        other = random_adapter(tiny_oracle, init_lora_weights="pissa", **config)
        with pytest.raises(UnsupportedModelError, match="other layers, ranks or scales"):
            llm.sync.load_lora("other", other)


def test_an_adapter_or_a_classifier_cannot_draft(tiny_folder, tiny_oracle, tmp_path):
    save_adapter(tmp_path / "a", tiny_oracle, base=tiny_folder)
    with pytest.raises(LLMError, match="adapter"):
        LLM(tiny_folder, speculate=DraftModel(tmp_path / "a"))
    AutoModelForSequenceClassification.from_pretrained(tiny_folder).save_pretrained(tmp_path / "b")
    byte_tokenizer().save_pretrained(tmp_path / "b")
    with pytest.raises(InvalidRequestError, match="no language-model head"):
        LLM(tiny_folder, speculate=DraftModel(tmp_path / "b"))


def test_the_model_that_peft_has_wrapped_brings_its_adapter(make_llm, tiny_llm, tiny_oracle):
    adapted = random_adapter(tiny_oracle)
    inner = adapted.get_base_model()  # The object that `get_peft_model` was given.
    adapted.add_adapter("idle", LoraConfig(modules_to_save=["embed_tokens"]))
    tiny_llm.sync.load_lora("a", inner)
    assert_greedy_matches(adapted, tiny_llm.sync.generate(PROMPT, lora="a", **GREEDY))
    llm = make_llm(inner, tokenizer=byte_tokenizer())
    assert_greedy_matches(adapted, llm.sync.generate(PROMPT, **GREEDY))
    assert_greedy_matches(tiny_oracle, llm.sync.generate(PROMPT, lora=False, **GREEDY))


def test_a_config_that_is_left_after_unloading_is_no_adapter(make_llm, tiny_oracle):
    adapted = random_adapter(tiny_oracle)
    config, merged = adapted.peft_config, adapted.merge_and_unload()
    merged.peft_config = config  # As older PEFT leaves it.
    llm = make_llm(merged, tokenizer=byte_tokenizer())
    assert llm.loras == []
    assert_greedy_matches(merged, llm.sync.generate(PROMPT, **GREEDY))


def test_a_merged_model_is_not_adapted_twice(tiny_oracle):
    adapted = random_adapter(tiny_oracle)
    adapted.merge_adapter()
    with pytest.raises(UnsupportedModelError, match="unmerge_adapter"):
        LLM(adapted, tokenizer=byte_tokenizer())


@pytest.mark.parametrize(
    ("base", "message"),
    [
        (None, "does not name the base"),
        ("/no/such", "adapter for '/no/such'"),
        (".", "adapter too"),
    ],
)
def test_a_base_that_cannot_be_found(tiny_oracle, tmp_path, monkeypatch, base, message):
    save_adapter(tmp_path, tiny_oracle)
    edit_config(tmp_path, base_model_name_or_path=base)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelLoadError, match=message):
        LLM(tmp_path)


def test_a_bad_adapter_is_refused_by_name_and_replaces_nothing(tiny_llm, tiny_oracle, tmp_path):
    adapted = save_adapter(tmp_path, tiny_oracle)
    tiny_llm.sync.load_lora("a", tmp_path)
    paths = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    saved, tensors = [path.read_bytes() for path in paths], copy.deepcopy(load_file(paths[1]))
    key = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"

    def refused(message, source=tmp_path, error=ModelLoadError):
        with pytest.raises(error, match=message):
            tiny_llm.sync.load_lora("a", source)
        for path, content in zip(paths, saved, strict=True):
            path.write_bytes(content)

    for changes, message in [
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"a_new_variant": True}, "a_new_variant"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "not a regex"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
    ]:
        edit_config(tmp_path, **changes)
        refused(message)
    for changed, message in [
        ({name: x for name, x in tensors.items() if name != key}, "up_proj.lora_B.weight is miss"),
        (tensors | {key: tensors[key] * torch.nan}, "NaN"),
        (tensors | {key: tensors[key].T.contiguous()}, "do not fit together"),
        (tensors | {key: tensors[key].long()}, "torch.int64"),
        (tensors | {key.replace("lora_B", "lora_E"): torch.ones(1)}, "lora_E.* lacks"),
        ({}, "no tensors"),
    ]:
        save_file(changed, paths[1])
        refused(message)
    paths[1].write_bytes(saved[1][:1000])
    refused("truncated")
    paths[1].unlink()
    refused("adapter_model.safetensors")
    paths[0].unlink()
    refused("not an adapter")
    refused(
        "up_proj has the shape",
        random_adapter(random_model(intermediate_size=64), target_modules=["up_proj"]),
    )
    refused("layers.2.* lacks", random_adapter(random_model(num_hidden_layers=3)))
    refused("IA3", get_peft_model(copy.deepcopy(tiny_oracle), IA3Config()))
    refused("a PEFT model", tiny_oracle, InvalidRequestError)
    assert_greedy_matches(adapted, tiny_llm.sync.generate(PROMPT, lora="a", **GREEDY))


def test_names_that_were_saved_through_torchs_wrappers(tiny_llm, tiny_oracle, tmp_path):
    adapted = save_adapter(tmp_path, tiny_oracle)
    path = tmp_path / "adapter_model.safetensors"
    wrapped = {
        "_orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(wrapped, path)
    tiny_llm.sync.load_lora("a", tmp_path)
    assert_greedy_matches(adapted, tiny_llm.sync.generate(PROMPT, lora="a", **GREEDY))


def test_files_as_other_tools_save_them(tiny_llm, tiny_oracle, tmp_path):
    adapted = random_adapter(tiny_oracle)
    adapted.save_pretrained(tmp_path, safe_serialization=False)
    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    tiny_llm.sync.load_lora("a", str(tmp_path))
    assert_greedy_matches(adapted, tiny_llm.sync.generate(PROMPT, lora="a", **GREEDY))
