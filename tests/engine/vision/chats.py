"""Chats with pictures, and the comparison of their replies with transformers'."""

import torch

from tests.tiny_vision import oracle_image_logprobs, oracle_inputs, picture

# transformers would take a placeholder in a reply for an image's.
BYTES = list(range(256))
GREEDY = {"max_tokens": 24, "temperature": 0, "logprobs": 0, "allowed_token_ids": BYTES}
SHORT = GREEDY | {"max_tokens": 3}


def chat(*parts):
    """Each part is text, or the arguments of a picture."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": picture(*part)}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def assert_is_transformers(folder, oracle, messages, reply):
    inputs = oracle_inputs(folder, messages)
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    expected = oracle_image_logprobs(oracle, inputs, reply.token_ids)
    best = expected[len(reply.prompt_token_ids) - 1 : -1, BYTES].max(-1)
    assert reply.token_ids == best.indices.tolist()
    found = torch.tensor([entry.logprob for entry in reply.logprobs])
    torch.testing.assert_close(found, best.values, atol=1e-3, rtol=0)
