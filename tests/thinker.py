"""A tiny Qwen3 whose weights are set by hand, so that it thinks at length and then answers."""

import itertools

import torch

from tests.tiny import random_model

ANSWER = "Blue."
THOUGHT_TOKENS = 600
_WIDTH = 96


def save_thinker(folder, tokenizer):
    """Its layers add nothing, so each token follows from the one before it alone."""

    def ids(*texts):
        return [token for text in texts for token in tokenizer.encode(text)]

    end = tokenizer.eos_token_id
    # These ids are words in Qwen's vocabulary, and none is used below.
    thoughts = range(30_000, 30_000 + THOUGHT_TOKENS)
    closing = ids("</think>", "\n\n", ANSWER)
    chains = [[*ids("\n", "<think>"), *thoughts, *closing, end], ids(" is Paris")]
    sizes = {"vocab_size": len(tokenizer), "hidden_size": _WIDTH, "max_position_embeddings": 4096}
    model = random_model("qwen3", eos_token_id=end, num_hidden_layers=1, **sizes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
                parameter.zero_()
        model.model.norm.weight.fill_(1)
        embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
        embeddings[:, 0] = 0
        embeddings /= embeddings.norm(dim=1, keepdim=True)
        for token, following in itertools.chain(*map(itertools.pairwise, chains)):
            head[following] += 20 * embeddings[token]
        # Where a grammar forbids the chain, it ends as soon as it may.
        embeddings[:, 0], head[end, 0] = 0.1, 20
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=20, top_p=0.95)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
