"""The loop and the reward function in docs/training.md run as they are written."""

import ast
import asyncio
import re
from pathlib import Path

import pytest
import torch

from inproc_llm import LLM
from tests.engine.loader.test_kinds import save
from tests.tiny import byte_tokenizer, oracle_logprobs, random_model

PAGE = Path(__file__).parents[1] / "docs" / "training.md"


def compiled(word):
    snippets = re.findall(r"```python\n(.*?)```", PAGE.read_text(), flags=re.S)
    (source,) = (snippet for snippet in snippets if word in snippet)
    return compile(source, PAGE.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def test_the_loop_samples_the_current_model_whatever_the_checkpoints_defaults():
    model, steps = random_model(), []
    model.generation_config.update(
        do_sample=True, temperature=0.3, top_k=3, top_p=0.5, min_p=0.4, repetition_penalty=2.0
    )

    def train(model, rollouts):
        (reply,) = rollouts
        for choice in reply.choices:
            ids, start = reply.prompt_token_ids + choice.token_ids, len(reply.prompt_token_ids)
            policy = (oracle_logprobs(model, ids)[start - 1 : -1] / 0.8).log_softmax(-1)
            expected = policy[range(len(policy)), choice.token_ids].tolist()
            assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=1e-3)
        steps.append(len(reply.choices))
        model.model.norm.weight.data.neg_()

    names = {"LLM": LLM, "model": model, "tokenizer": byte_tokenizer(), "train": train}
    names["loader"] = [["Hi"], ["Hi"]]
    asyncio.run(eval(compiled("ON_POLICY"), names))
    names["llm"].close()
    assert steps == [8, 8]


def test_the_reward_function_scores_as_transformers_does(tmp_path):
    model = save(tmp_path, "AutoModelForSequenceClassification", num_labels=1)
    names = {"LLM": LLM, "REWARD_MODEL": tmp_path}
    eval(compiled("REWARD_MODEL"), names)
    prompt = [{"role": "user", "content": "Hi"}]
    completion = [{"role": "assistant", "content": "Hello"}]
    with names["judge"]:
        found = names["reward"]([prompt], [completion])
    ids = byte_tokenizer().apply_chat_template(prompt + completion)["input_ids"]
    assert found == pytest.approx(model(torch.tensor([ids])).logits[0].tolist(), abs=1e-4)
