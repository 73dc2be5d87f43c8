"""Trains an EAGLE-3 head on a model's own replies, for `LLM(MODEL, speculate=DraftModel(FOLDER))`.

PROMPTS has a prompt on each line: text, or in a .jsonl file a string or a list of messages.
The replies are kept in FOLDER/replies.jsonl, so a second run only trains. During training the
hidden states lie in FOLDER too, at 8 bytes times the hidden size for each token.
"""

import argparse
import json
import math
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding, rotate_half

from inproc_llm import LLM, LLMError, Reply, Request

ARCHITECTURE = "LlamaForCausalLMEagle3"
STEPS = 3  # Drafted tokens in a row, in training and in the report.
BATCH = 8  # Replies for each update.
TEMPERATURE = 0.7  # Of the sampled replies, and of the distribution that the head learns.
Text = dict[str, Tensor]


class Head(nn.Module):
    """Row i reads the target's state at i and token i + 1, and predicts token i + 2."""

    def __init__(self, config: LlamaConfig, embedding: Tensor, vocabulary: Tensor) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        shapes = {"q": (2 * size, queries), "k": (2 * size, keys), "v": (2 * size, keys)}
        shapes["o"] = (queries, size)
        attention = {f"{name}_proj": nn.Linear(*shapes[name], bias=False) for name in shapes}
        # A row's token reaches its output only through attention. With equal queries and keys,
        # each row starts out attending to itself.
        shared = nn.init.normal_(attention["k_proj"].weight, std=(2 * size) ** -0.5).data
        by_head = shared.view(-1, config.head_dim, 2 * size).repeat_interleave(queries // keys, 0)
        attention["q_proj"].weight.data.copy_(by_head.flatten(0, 1))
        self.midlayer: Any = nn.ModuleDict({"self_attn": nn.ModuleDict(attention)})
        self.midlayer.mlp = LlamaMLP(config)
        for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm"):
            self.midlayer[name] = nn.RMSNorm(size, config.rms_norm_eps)
        self.fc = nn.Linear(3 * size, size, bias=False)
        self.norm = nn.RMSNorm(size, config.rms_norm_eps)
        self.lm_head = nn.Linear(size, len(vocabulary), bias=False).requires_grad_(False)
        self.rotary = LlamaRotaryEmbedding(config)
        self.embedding = nn.Buffer(embedding, persistent=False)
        self.vocabulary = nn.Buffer(vocabulary, persistent=False)
        self.tap_scale = nn.Buffer(torch.ones(3 * size), persistent=False)

    def project(self, taps: Tensor) -> Tensor:
        return self.fc(functional.dropout(taps * self.tap_scale, 0.1, self.training))

    def forward(
        self, hidden: Tensor, tokens: Tensor, rows: Tensor, cache: list[Any], first: int = 0
    ) -> Tensor:
        """One more token of the drafts that start at `rows`. Those before `first` only add keys."""
        layer, attention = self.midlayer, self.midlayer.self_attn
        embedded = layer.input_layernorm(self.embedding[tokens].float())
        x = torch.cat([embedded, layer.hidden_norm(hidden.float())], -1)
        cos, sin = self.rotary(x, rows[None] + len(cache))

        def split(y: Tensor) -> Tensor:
            return y.unflatten(-1, (-1, self.config.head_dim)).transpose(0, 1)

        query, key = split(attention.q_proj(x[first:])), split(attention.k_proj(x))
        query = query * cos[:, first:] + rotate_half(query) * sin[:, first:]
        cache.append((key * cos + rotate_half(key) * sin, split(attention.v_proj(x)), rows[None]))
        keys, values, starts = (torch.cat(parts, 1) for parts in zip(*cache, strict=True))
        # A draft sees the real text up to its start, and its own earlier tokens.
        mask, real = starts == rows[first:, None], cache[0][2]
        mask[:, : real.shape[1]] = real <= rows[first:, None]
        mixed = functional.scaled_dot_product_attention(
            query[None], keys[None], values[None], mask, enable_gqa=True
        )
        hidden = hidden[first:] + attention.o_proj(mixed[0].transpose(0, 1).flatten(1))
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden.float()))

    def save(self, folder: Path) -> None:
        tensors = self.state_dict() | {"fc.weight": self.fc.weight.detach() * self.tap_scale}
        tensors = {name: tensor.cpu().bfloat16() for name, tensor in tensors.items()}
        tensors["d2t"] = self.vocabulary.cpu() - torch.arange(len(self.vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(self.config.vocab_size), self.vocabulary.cpu())
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        self.config.save_pretrained(folder)


def read_prompts(path: Path, field: str | None) -> list[Any]:
    prompts = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                row = json.loads(line) if path.suffix == ".jsonl" else line
                prompts.append(row[field] if field else row)
                if not isinstance(prompts[-1], str | list):
                    raise TypeError
        except (ValueError, LookupError, TypeError):
            sys.exit(f"{path}:{number} has no prompt. In a JSON object, --field names its key.")
    return prompts if len(prompts) > 1 else sys.exit(f"{path} needs at least two prompts.")


def make_head(target: Any, replies: list[Reply], vocab_size: int, mlp_size: int | None) -> Head:
    own, embedding = target.config.get_text_config(), target.get_input_embeddings().weight.detach()
    layers, heads = own.num_hidden_layers, math.gcd(own.hidden_size, own.num_attention_heads)
    taps = (1, 2 * layers // 3, 9 * layers // 10)
    seen = torch.tensor([token for r in replies for token in r.prompt_token_ids + r.token_ids])
    # Ties go to the lower id, which in most vocabularies is the commoner token.
    ranked = seen.bincount(minlength=len(embedding)).argsort(descending=True, stable=True)
    vocabulary = ranked[:vocab_size].sort().values.to(target.device)
    config = LlamaConfig(
        architectures=[ARCHITECTURE],
        num_hidden_layers=1,
        hidden_size=own.hidden_size,
        intermediate_size=mlp_size or 2 * own.hidden_size,
        num_attention_heads=heads,
        num_key_value_heads=math.gcd(heads, getattr(own, "num_key_value_heads", None) or heads),
        head_dim=min(getattr(own, "head_dim", None) or own.hidden_size // heads, 128),
        max_position_embeddings=getattr(own, "max_position_embeddings", 32_768),
        rope_theta=1e6,
        vocab_size=len(embedding),
        draft_vocab_size=len(vocabulary),
        eagle_config={"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]},
        dtype="bfloat16",
    )
    head = Head(config, embedding, vocabulary).to(target.device)
    # The target's own rows stay frozen, so the head can draft tokens that it has rarely seen.
    head.lm_head.weight.copy_(target.get_output_embeddings().weight.detach()[vocabulary])
    return head


@torch.no_grad()
def record(target: Any, head: Head, reply: Reply, path: Path) -> Path:
    """Running the target costs several epochs of the head, so it runs once, into a file."""
    tokens = torch.tensor(reply.prompt_token_ids + reply.token_ids, device=target.device)
    options = {"output_hidden_states": True, "use_cache": False, "logits_to_keep": 1}
    states = target(tokens[None], **options).hidden_states
    layers = head.config.eagle_config["eagle_aux_hidden_state_layer_ids"]
    taps = torch.cat([states[layer + 1][0] for layer in layers], -1).bfloat16()
    text = {"tokens": tokens, "taps": taps, "final": states[-1][0].bfloat16()}
    save_file(text | {"first": torch.tensor(len(reply.prompt_token_ids) - 1)}, path)
    return path


def unroll(head: Head, text: Text) -> Iterator[tuple[Tensor, Tensor]]:
    """Drafts from every row of a reply. Yields each step's loss, and the rows still right."""
    tokens, first, cache = text["tokens"], int(text["first"]), list[Any]()
    rows = torch.arange(len(tokens) - 2, device=tokens.device)
    hidden = head.project(text["taps"][rows].float())
    for step in range(STEPS):
        hidden = head(hidden, tokens[rows + step + 1], rows, cache, first)
        rows, first = rows[first:], 0
        state, wanted = head.norm(hidden.float()), text["final"][rows + step + 1].float()
        logits, teacher = head.lm_head(state), (head.lm_head(wanted) / TEMPERATURE).softmax(-1)
        loss = functional.cross_entropy(logits, teacher, reduction="sum")
        # The target's last state says much more than its likeliest tokens, when replies are few.
        loss += 10 * ((state - wanted).square().mean(-1) / wanted.square().mean(-1)).sum()
        right = head.vocabulary[logits.argmax(-1)] == tokens[rows + step + 2]
        yield loss, rows[right]
        # What follows a wrong token is never accepted, so it is not worth learning.
        going_on = right & (rows + step + 3 < len(tokens))
        if not going_on.any():
            break
        hidden, rows = hidden[going_on], rows[going_on]


@torch.no_grad()
def acceptance(head: Head, paths: list[Path]) -> float:
    """The tokens that each verification would give, counting the target's own."""
    tokens = verifications = 0
    for path in paths:
        text = load_file(path, str(head.embedding.device))
        right = torch.cat([rows for _, rows in unroll(head.eval(), text)])
        accepted, row = right.bincount(minlength=len(text["tokens"])).tolist(), int(text["first"])
        tokens += len(accepted) - 2 - row
        while row < len(accepted) - 2:
            row, verifications = row + accepted[row] + 1, verifications + 1
    return tokens / verifications


def orthogonalize(matrix: Tensor) -> Tensor:
    """Muon's update. torch's Muon computes in bfloat16, which most CPUs do very slowly."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def train(head: Head, paths: list[Path], epochs: int, rate: float) -> Iterator[int]:
    """Yields each epoch's number as it ends."""
    device = head.embedding.device
    sample = [load_file(path, str(device)) for path in paths[:16]]
    taps, final = (torch.cat([t[k][t["first"] :] for t in sample]) for k in ("taps", "final"))
    # Layers and channels differ in size by orders of magnitude. Saving folds this into `fc`.
    head.tap_scale.copy_((taps.float().square().mean(0) + 1e-8).rsqrt())
    head.norm.weight.data.copy_(final.float().square().mean(0).sqrt())
    momenta = {p: torch.zeros_like(p) for p in head.parameters() if p.ndim > 1 and p.requires_grad}
    adam = torch.optim.Adam([p for p in head.parameters() if p.ndim == 1])
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    for epoch in range(epochs):
        order = random.sample(paths, len(paths))
        for start in range(0, len(order), BATCH):
            for path in order[start : start + BATCH]:
                text = load_file(path, str(device))
                with torch.autocast(device.type, torch.bfloat16, enabled=fast):
                    losses = [loss for loss, _ in unroll(head.train(), text)]
                torch.stack(losses).sum().backward()
            now = adam.param_groups[0]["lr"] = rate * (1 - (epoch + start / len(order)) / epochs)
            adam.step()
            for weight, momentum in momenta.items():
                update = orthogonalize(weight.grad.lerp(momentum.lerp_(weight.grad, 0.1), 0.9))
                # This gives each update the size of Adam's, so one rate serves both.
                update *= 0.2 * max(weight.shape) ** 0.5
                weight.data.mul_(1 - 0.1 * now).sub_(update, alpha=now)
            head.zero_grad()
        yield epoch + 1


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(command: list[str] | None = None) -> Head:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id or a folder")
    add("prompts", metavar="PROMPTS", type=Path)
    add("folder", metavar="FOLDER", type=Path)
    add("--field", help="the key of the prompt, if the lines are JSON objects")
    add("--replies", type=positive, default=1, help="for a prompt: one greedy, the rest sampled")
    add("--max-tokens", type=positive, default=512, help="in a reply")
    add("--epochs", type=positive, default=6)
    add("--rate", type=float, default=5e-3, help="the first learning rate, which falls to zero")
    add("--vocab-size", type=positive, default=16_384, help="drafts use the commonest tokens")
    add("--mlp-size", type=positive, help="default: twice the hidden size")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args(command)
    prompts = read_prompts(given.prompts, given.field)
    existing = given.folder / "config.json"
    if existing.exists() and ARCHITECTURE not in existing.read_text():
        parser.error(f"{given.folder} holds another model, which the head would overwrite")
    if not 0 < given.rate < 1:
        parser.error("--rate must lie between 0 and 1")
    config = AutoConfig.from_pretrained(given.model).get_text_config()
    if config.num_hidden_layers < 4:
        sys.exit("A head reads three layers after the first, so the model needs at least four.")
    given.folder.mkdir(parents=True, exist_ok=True)
    requests = [
        Request(prompt, temperature=TEMPERATURE if row >= len(prompts) else 0, seed=row)
        for row, prompt in enumerate(prompts * given.replies)
    ]
    with LLM(given.model, device=given.device) as llm:
        answer = llm.sync.chat_batch if llm.tokenizer.chat_template else llm.sync.generate_batch
        kept = given.folder / "replies.jsonl"
        replies = answer(requests, max_tokens=given.max_tokens, checkpoint=kept)
    needed = 8 * config.hidden_size * sum(len(r.prompt_token_ids + r.token_ids) for r in replies)
    if needed > shutil.disk_usage(given.folder).free:
        sys.exit(
            f"The hidden states need {needed / 1e9:.1f} GB, for which {given.folder} has no room."
        )

    random.seed(0)
    torch.manual_seed(0)
    dtype = "float32" if given.device.type == "cpu" else "auto"
    target = AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype, device_map=given.device)
    # One prompt in 25 is held out, with all its replies, to measure the acceptance on.
    usable = [(row, reply) for row, reply in enumerate(replies) if len(reply.token_ids) > 1]
    training = [reply for row, reply in usable if row % len(prompts) % 25]
    held_out = [reply for row, reply in usable if row % 25 == 0 and row < len(prompts)]
    if not training or not held_out:
        sys.exit("Too few replies have a second token to draft.")
    head = make_head(target, training, given.vocab_size, given.mlp_size)
    with tempfile.TemporaryDirectory(dir=given.folder) as states:
        print(f"Reading the hidden states of {len(training + held_out)} replies", flush=True)
        texts = enumerate(training + held_out)
        paths = [record(target, head, reply, Path(states, str(i))) for i, reply in texts]
        del target
        for epoch in train(head, paths[: len(training)], given.epochs, given.rate):
            head.save(given.folder)
            tokens = acceptance(head, paths[len(training) :])
            print(f"Epoch {epoch}: {tokens:.2f} tokens a step on held-out prompts", flush=True)
    return head.eval()


if __name__ == "__main__":
    try:
        main()
    except (LLMError, OSError, UnicodeError) as error:
        sys.exit(str(error))
