"""Random heads of their authors' packages, each saved by that package, and its logits there.

Each maker saves a head for the transformers model `target` in `folder`. It returns a function from
a sequence's tokens and its draft so far to the logits of the next draft token, in the target's ids.
"""

import functools

import torch
from transformers import LlamaConfig, Qwen3Config

from tests.spec.heads import MASK, add_mtp, draft_vocabulary


def import_speculators():
    import speculators.models.mtp.model_definitions

    return speculators


def _layers(kind, target, count, **settings):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"vocab_size": target.config.vocab_size, "hidden_size": target.config.hidden_size}
    settings = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}} | settings
    return kind(
        **sizes, intermediate_size=40, num_hidden_layers=count, rms_norm_eps=1e-3, **settings
    )


def _randomise(head):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in head.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(std=1.5 * parameter.shape[-1] ** -0.5, generator=generator)
        else:
            parameter.data.normal_(float("norm" in name), 0.2, generator=generator)
    return head.eval()


@functools.lru_cache(8)
def _all_states(target, tokens):
    return target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states


def _states(target, tokens, layers):
    states = _all_states(target, tuple(tokens))
    return torch.cat([states[layer] for layer in layers], dim=-1)


def _in_target_ids(logits, head):
    if getattr(head, "t2d", None) is None:
        return logits
    return torch.full(head.t2d.shape, -torch.inf).masked_scatter(head.t2d, logits)


def _shrink_vocabulary(head, vocab_size):
    d2t, t2d = draft_vocabulary(vocab_size)
    head.d2t.copy_(d2t)
    head.t2d.copy_(t2d)


def _causal_mask(length):
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


def specforge_eagle3(folder, target, **settings):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    vocab_size = target.config.vocab_size
    config = _layers(LlamaConfig, target, 1, **settings)
    config.draft_vocab_size = len(draft_vocabulary(vocab_size)[0])
    config.eagle_config = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    head = _randomise(LlamaForCausalLMEagle3(config))
    _shrink_vocabulary(head, vocab_size)
    # As AngelSlim's are: pickled, and without the embedding.
    head.config.architectures = [type(head).__name__]
    head.config.save_pretrained(folder)
    tensors = {name: x for name, x in head.state_dict().items() if "embed_tokens" not in name}
    torch.save(tensors, folder / "pytorch_model.bin")

    def logits(tokens, draft):
        """Its unrolled training steps, in which the last row is the one that drafts."""
        rows, following = len(tokens) - 1, [*tokens[1:], *draft]
        states = head.project_hidden_states(_states(target, tokens[:-1], (1, 2, 3)))
        cache, positions = [[], []], torch.arange(rows)[None]
        for step in range(len(draft) + 1):
            embeddings = target.get_input_embeddings()(torch.tensor([following[step:][:rows]]))
            states = head.backbone(embeddings, states, cache, _causal_mask(rows), positions)
        return _in_target_ids(head.compute_logits(states)[0, -1], head)

    return logits


def _speculators_config(speculators, algorithm):
    return speculators.SpeculatorsConfig(
        algorithm=algorithm,
        proposal_methods=[speculators.proposals.GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path=None, architectures=[]),
    )


def speculators_eagle3(folder, target, kind=LlamaConfig, layer_settings=(), **settings):
    speculators, vocab_size = import_speculators(), target.config.vocab_size
    config = speculators.models.Eagle3SpeculatorConfig(
        transformer_layer_config=_layers(
            kind, target, 1, attn_implementation="eager", **dict(layer_settings)
        ),
        draft_vocab_size=len(draft_vocabulary(vocab_size)[0]),
        speculators_config=_speculators_config(speculators, "eagle3"),
        **settings,
    )
    head = _randomise(speculators.models.Eagle3DraftModel(config))
    _shrink_vocabulary(head, vocab_size)
    head.save_pretrained(folder)
    depth = target.config.num_hidden_layers
    layers = settings.get("eagle_aux_hidden_state_layer_ids", (2, depth // 2, depth - 3))
    outputs = []
    head.lm_head.register_forward_hook(lambda module, inputs, output: outputs.append(output))

    def logits(tokens, draft):
        """It takes each step's tokens from further along its input, which is padded for that."""
        states = _states(target, tokens[:-1], layers)
        states = torch.nn.functional.pad(states, (0, 0, 0, len(draft)))
        ids = torch.tensor([[*tokens[1:], *draft]])
        head(states, ids, torch.zeros_like(ids), ttt_steps=len(draft) + 1)
        return _in_target_ids(outputs.pop()[0, len(tokens) - 2], head)

    return logits


def _block(target, tokens, size):
    ids = torch.tensor([[tokens[-1], *[MASK] * (size - 1)]])
    positions = torch.arange(len(tokens) - 1 + size)[None]
    return {"noise_embedding": target.get_input_embeddings().weight[ids], "position_ids": positions}


def dflash(folder, target, block_size=6, layer_ids=(0, 2), **settings):
    from dflash.model import DFlashDraftModel, extract_context_feature

    own = {"mask_token_id": MASK, "block_size": block_size}
    own |= {"target_layer_ids": list(layer_ids)} if layer_ids else {}
    depth = target.config.num_hidden_layers
    config = _layers(Qwen3Config, target, 2, dflash_config=own, num_target_layers=depth, **settings)
    head = _randomise(DFlashDraftModel(config))
    head.save_pretrained(folder)

    def logits(tokens, draft):
        states = _all_states(target, tuple(tokens[:-1]))
        context = extract_context_feature(states, head.target_layer_ids)
        hidden = head(target_hidden=context, **_block(target, tokens, block_size))
        return head.compute_logits(hidden, target.lm_head)[0, 1 + len(draft)]

    return logits


def specforge_dspark(folder, target):
    from specforge.modeling.draft.dspark import DSparkDraftModel

    own = {"mask_token_id": MASK, "target_layer_ids": [0, 2], "markov_rank": 12}
    own |= {"enable_confidence_head": True}
    settings = {"block_size": 5, "num_target_layers": target.config.num_hidden_layers}
    config = _layers(
        Qwen3Config, target, 2, dflash_config=own, attn_implementation="eager", **settings
    )
    head = _randomise(DSparkDraftModel(config))
    head.save_pretrained(folder)

    def logits(tokens, draft):
        """As it is trained: the first row of the block has the first draft token as its label."""
        context = _states(target, tokens[:-1], (1, 3))
        hidden = head(target_hidden=context, **_block(target, tokens, 5))[0, len(draft)][None, None]
        previous = torch.tensor([[*tokens, *draft][-1:]])
        plain = target.lm_head(hidden)
        return head.apply_logits_head(plain, prev_token_ids=previous, hidden_states=hidden)[0, 0]

    return logits


def speculators_block(folder, target, algorithm, **settings):
    """DFlash or DSpark, with a smaller vocabulary."""
    speculators, vocab_size = import_speculators(), target.config.vocab_size
    prefix = {"dflash": "DFlash", "dspark": "DSpark"}[algorithm]
    config = getattr(speculators.models, f"{prefix}SpeculatorConfig")(
        transformer_layer_config=_layers(Qwen3Config, target, 2, attn_implementation="eager"),
        draft_vocab_size=len(draft_vocabulary(vocab_size)[0]),
        speculators_config=_speculators_config(speculators, algorithm),
        **{"block_size": 5, "aux_hidden_state_layer_ids": [1, 3], "mask_token_id": MASK} | settings,
    )
    head = _randomise(getattr(speculators.models, f"{prefix}DraftModel")(config))
    head.embed_tokens.weight.data.copy_(target.get_input_embeddings().weight)
    _shrink_vocabulary(head, vocab_size)
    head.save_pretrained(folder)

    def logits(tokens, draft):
        """Its training pass, over a text in which only the last token can be an anchor."""
        ids = torch.tensor([[*tokens, *[0] * 6]])
        states = _states(target, ids[0].tolist(), (1, 3))
        anchors = (torch.arange(ids.shape[1]) == len(tokens) - 1)[None]
        final = states[..., : target.config.hidden_size]
        hidden, block, *_ = head._backbone_forward(
            states, ids, anchors, final, torch.zeros_like(ids), max_anchors=1
        )
        row = len(draft) + (not config.sample_from_anchor)
        own = block[0, row]
        if algorithm == "dspark":
            previous = torch.tensor([[*tokens, *draft][-1:]])
            own += head.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)[0, 0]
        return _in_target_ids(own, head)

    return logits


def mtp(folder, target):
    """Here `folder` is the target's own, which gets the head's tensors."""
    definitions = import_speculators().models.mtp.model_definitions
    layer = definitions.mtp_model_classes[target.config.model_type].first_layer_class(target.config)
    names = {"fc": "input_proj", "norm": "final_layernorm"}
    names |= {"pre_fc_norm_embedding": "token_layernorm", "pre_fc_norm_hidden": "hidden_layernorm"}
    tensors = {}
    for name, x in add_mtp(folder).items():
        first, rest = name.removeprefix("layers.0.").split(".", 1)
        tensors[f"{names.get(first, first)}.{rest}"] = x
    if "mlp.experts.0.up_proj.weight" in tensors:  # On disk each expert has tensors of its own.
        stacks = (
            torch.stack([tensors.pop(f"mlp.experts.{n}.{part}_proj.weight") for n in range(5)])
            for part in ("gate", "up", "down")
        )
        gate, up, tensors["mlp.experts.down_proj"] = stacks
        tensors["mlp.experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
    layer.eval().load_state_dict(tensors)

    def logits(tokens, draft):
        states = _states(target, tokens[:-1], (-1,))
        for count in range(len(draft) + 1):
            ids = torch.tensor([[*tokens[1:], *draft[:count]]])
            positions = torch.arange(ids.shape[1]).expand(3, 1, -1)
            out = layer(
                states,
                target.get_input_embeddings()(ids),
                _causal_mask(ids.shape[1]),
                position_embeddings=target.model.rotary_emb(states, positions),
            )
            states = torch.cat([states, out[:, -1:]], dim=1)
        return target.lm_head(out[0, -1])

    return logits
