"""Workers of GGUF files, of quantised checkpoints, and of models that cannot generate."""

import openai
import pytest
import torch

from tests.engine.loader.test_kinds import save
from tests.gguf_files import tiny_gguf
from tests.quantized import save_quantized
from tests.rpc.client import fails_with
from tests.rpc.disagg.test_disaggregation import assert_is_greedy
from tests.rpc.fleet import LETTERS, MODEL, router
from tests.rpc.pairs import PROMPT, assert_no_prompt_was_computed, run_pair

QUESTION = [{"role": "user", "content": "Où est la gare ? 🚉"}]
LABELS = {0: "bad", 1: "fair", 2: "good"}


def save_gguf(folder):
    return folder / "model.gguf", tiny_gguf(folder / "model.gguf")


def save_gptq(folder):
    return folder, save_quantized(folder, "gptq")


@pytest.mark.parametrize("save_model", [save_gguf, save_gptq])
def test_a_pair_of_quantised_workers_transfers_its_cache(pair, tmp_path, save_model):
    source, oracle = save_model(tmp_path)
    prefill, decode = pair(model=source, dtype="float32")
    assert_is_greedy(*run_pair(prefill, decode, PROMPT, return_logprob=True), oracle, PROMPT)
    assert_no_prompt_was_computed(decode)


def test_a_model_with_no_head_embeds_and_refuses_to_generate(connect, make_llm, tmp_path):
    model = save(tmp_path, "AutoModel", tie_word_embeddings=False)
    worker = connect(make_llm(tmp_path))
    assert not worker.ask("GetModelInfo").is_generation
    with fails_with("INVALID_ARGUMENT", "head"):
        worker.complete(PROMPT)
    state = model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    found = worker.ask("Embed", tokenized={"input_ids": PROMPT}).embedding
    assert found == pytest.approx((state / state.norm()).tolist(), abs=1e-4)


@pytest.mark.slow
def test_the_router_serves_each_kind(connect, make_llm, tmp_path):
    for name in ("gguf", "gptq", "classifier"):
        (tmp_path / name).mkdir()
    llms = {
        "gguf": make_llm(save_gguf(tmp_path / "gguf")[0]),
        "gptq": make_llm(save_gptq(tmp_path / "gptq")[0]),
    }
    model = save(tmp_path / "classifier", "AutoModelForSequenceClassification", id2label=LABELS)
    workers = [connect(llm, served_name=name) for name, llm in llms.items()]
    workers.append(connect(make_llm(tmp_path / "classifier"), served_name=MODEL))
    with router(workers) as gateway:
        for name, llm in llms.items():
            routed = gateway.openai.chat.completions.create(
                model=name, messages=QUESTION, max_tokens=4, logprobs=True, extra_body=LETTERS
            )
            local = llm.sync.chat(QUESTION, max_tokens=4, logprobs=0, **LETTERS)
            assert routed.usage.prompt_tokens == local.usage.prompt_tokens
            found = [entry.logprob for entry in routed.choices[0].logprobs.content]
            assert found == pytest.approx([entry.logprob for entry in local.logprobs], abs=1e-4)
        (found,) = gateway.http("/v1/classify", {"model": MODEL, "input": "Fine."})["data"]
        expected = model(torch.tensor([list(b"Fine.")])).logits[0].softmax(-1)
        assert found["probs"] == pytest.approx(expected.tolist(), abs=1e-4)
        assert found["label"] == LABELS[int(expected.argmax())]
        with pytest.raises(openai.BadRequestError, match="head"):
            gateway.chat(QUESTION)
