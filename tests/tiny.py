"""Tiny random checkpoints saved by transformers, and transformers as the oracle for them."""

import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 258
VOCAB = 275  # More logits than tokens, and no multiple of a vector's width.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}


def byte_tokenizer():
    """Token `b` is the byte `b`; 256 to 258 are <|endoftext|>, <|im_start|> and <|im_end|>."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable}
    vocab |= {chr(256 + place): byte for place, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML
    )


def random_model(model_type="llama", seed=0, **config):
    """Weights large enough that every token matters, with no norm or bias left neutral."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = AutoConfig.for_model(model_type, **{**SMALL, **config})
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(std=1.5 * parameter.shape[-1] ** -0.5)
            else:
                parameter.data.normal_(mean=1.0 if "norm" in name else 0.0, std=0.2)
    return model.eval()


def save_tiny(folder, model_type="llama", seed=0, tokenizer=None, shard_size="1GB", **config):
    """Save a random model and a tokenizer in `folder`, and return the transformers model."""
    model = random_model(model_type, seed, **config)
    model.save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return model


@functools.cache
def smol_oracle():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


@torch.no_grad()
def oracle_logprobs(model, token_ids):
    """Row `p` holds the logprobs of the token after position `p`."""
    return model(torch.tensor([token_ids]), use_cache=False).logits[0].float().log_softmax(-1)


def assert_greedy_matches(model, reply, tolerance=1e-3):
    """Each token of a reply made with `logprobs=` is transformers' greedy one, as likely."""
    prompt, output = reply.prompt_token_ids, reply.token_ids
    expected = oracle_logprobs(model, prompt + output)[len(prompt) - 1 : -1]
    assert output == expected.argmax(-1).tolist()
    found = torch.tensor([entry.logprob for entry in reply.logprobs])
    torch.testing.assert_close(found, expected.max(-1).values, atol=tolerance, rtol=0)


def random_prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 256, (length,), generator=generator).tolist()


def scripted(token_ids):
    """A logits processor that makes the model write `token_ids`, and then repeat the last."""

    def processor(output_ids, logits):
        forced = torch.full_like(logits, -torch.inf)
        forced[token_ids[min(len(output_ids), len(token_ids) - 1)]] = 0
        return forced

    return processor
