"""Tiny random checkpoints that see images, and transformers as the oracle for their inputs."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests import families, transformers_families
from tests.tiny import SMALL, byte_tokenizer

# The placeholder is the first token after the byte tokenizer's own, in every family.
IMAGE_TOKEN = 259
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type in ('image', 'image_url') %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 24}
_SIGLIP = {**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
_QWEN3_VL = {
    "num_hidden_layers": 3,
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}


def _idefics(model_type, processor):
    """An image has 3 or 5 tiles, of 4 placeholders each."""
    places = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    others = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    return SimpleNamespace(
        model_type=model_type,
        text={"model_type": "llama"},
        vision={**_SIGLIP, "patch_size": 8},
        outer={"image_token_id": IMAGE_TOKEN, "scale_factor": 2},
        tokens=["<image>", *others, *places],
        marker="<image>",
        processor={
            "image_processor_type": f"{processor}ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
    )


def _qwen(model_type, text, **vision):
    """An image has a placeholder for each 32 by 32 pixels, and about 4 to 24 of them."""
    return SimpleNamespace(
        model_type=model_type,
        text=text,
        vision={**_TOWER, "depth": 3, "num_heads": 2, "num_position_embeddings": 16, **vision},
        outer={
            "image_token_id": IMAGE_TOKEN,
            "vision_start_token_id": IMAGE_TOKEN + 1,
            "vision_end_token_id": IMAGE_TOKEN + 2,
            "video_token_id": IMAGE_TOKEN + 3,
        },
        tokens=["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        marker="<|vision_start|><|image_pad|><|vision_end|>",
        processor={
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 24 * 32 * 32},
            "patch_size": 16,
            "temporal_patch_size": 2,
            "merge_size": 2,
            "image_mean": [0.5, 0.5, 0.5],
            "image_std": [0.5, 0.5, 0.5],
        },
    )


def _gemma3():
    """An image has 16 placeholders, which is more than the sliding window."""
    return SimpleNamespace(
        model_type="gemma3",
        text={**transformers_families.CONFIGS["gemma3_text"], "pad_token_id": 256},
        vision={**_SIGLIP, "patch_size": 4, "vision_use_head": False},
        outer={
            "image_token_index": IMAGE_TOKEN,
            "boi_token_index": IMAGE_TOKEN + 1,
            "eoi_token_index": IMAGE_TOKEN + 2,
            "mm_tokens_per_image": 16,
        },
        tokens=["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        marker="<start_of_image>",
        processor={
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 32, "width": 32},
        },
    )


def _gemma4(model_type, two_way, vision):
    """An image has up to 70 placeholders, the lowest limit that the processor takes."""
    text = transformers_families.CONFIGS[f"{model_type}_text"]
    sizes = {"patch_size": 2, "pooling_kernel_size": 2}
    return SimpleNamespace(
        model_type=model_type,
        text={**text, "pad_token_id": 256, "use_bidirectional_attention": two_way},
        vision={**vision, **sizes},
        outer={
            "image_token_id": IMAGE_TOKEN,
            "boi_token_id": IMAGE_TOKEN + 1,
            "eoi_token_id": IMAGE_TOKEN + 2,
        },
        tokens=["<|image|>", "<|image>", "<image|>"],
        marker="<|image|>",
        processor={"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70, **sizes},
    )


_GEMMA4_TOWER = {
    **_TOWER,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "position_embedding_size": 560,
}
_UNIFIED_TOWER = {"mm_embed_dim": 16, "mm_posemb_size": 280, "output_proj_dims": 16}
FAMILIES = {
    "idefics3": _idefics("idefics3", "Idefics3"),
    "smolvlm": _idefics("smolvlm", "SmolVLM"),
    "qwen3_vl": _qwen("qwen3_vl", _QWEN3_VL, deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen("qwen3_vl_moe", _QWEN3_VL | _EXPERTS, deepstack_visual_indexes=[0, 1]),
    "qwen3_5": _qwen("qwen3_5", families.CONFIGS["qwen3_5_text"]),
    "qwen3_5_moe": _qwen("qwen3_5_moe", families.CONFIGS["qwen3_5_moe_text"]),
    "gemma3": _gemma3(),
    "gemma4": _gemma4("gemma4", "vision", {**_GEMMA4_TOWER, "standardize": True}),
    "gemma4_causal": _gemma4("gemma4", None, {**_GEMMA4_TOWER, "use_clipped_linears": True}),
    "gemma4_unified": _gemma4("gemma4_unified", "vision", _UNIFIED_TOWER),
}


def save_tiny_vision(folder, family, seed=0, tower=None, **config):
    """Save a model, its tokenizer and its processor's settings, and return transformers' model.

    `config` is for the language model, and `tower` for the vision config.
    """
    spec, folder = FAMILIES[family], Path(folder)
    model = random_vision_model(family, seed, tower, **config)
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(spec.tokens, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", spec.marker)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(spec.processor))
    return model


def random_vision_model(family, seed=0, tower=None, **config):
    spec = FAMILIES[family]
    text, vision = {**SMALL, **spec.text, **config}, {**spec.vision, **(tower or {})}
    if family.startswith("qwen"):
        vision["out_hidden_size"] = text["hidden_size"]
    is_tied = text.setdefault("tie_word_embeddings", family.startswith("gemma"))
    parts = json.loads(json.dumps({"text_config": text, "vision_config": vision}))  # A copy.
    whole = AutoConfig.for_model(
        spec.model_type, **parts, **spec.outer, tie_word_embeddings=is_tied
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(whole, attn_implementation="eager")
        for module in model.modules():
            _randomize(module)
    return model.eval()


def _randomize(module):
    """Weights large enough that every token and pixel matters, with nothing left neutral."""
    kind = type(module).__name__
    # These norms add 1 to their weights.
    is_offset = kind in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Gemma3RMSNorm")
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.ndim > 1:
            inputs = parameter[0].numel() if "Conv" in kind else parameter.shape[-1]
            parameter.data.normal_(std=1.5 * inputs**-0.5)
        else:
            is_gain = "Norm" in kind and name == "weight" and not is_offset
            parameter.data.normal_(mean=float(is_gain), std=0.2)
    for name, buffer in module.named_buffers(recurse=False):
        if name in ("std_bias", "std_scale"):
            buffer.normal_(mean=0.5, std=0.2)
        elif name.endswith(("put_min", "put_max")):
            buffer.fill_(-2.0 if name.endswith("min") else 2.0)


def picture(seed, width=96, height=64):
    """Blots of colour, which still differ from place to place once they are scaled down."""
    blots = Image.frombytes("RGB", (7, 5), random.Random(seed).randbytes(7 * 5 * 3))
    return blots.resize((width, height), Image.Resampling.BILINEAR)


def oracle_inputs(folder, messages, **processor_kwargs):
    """transformers' arguments for a chat whose images are `{"type": "image", "image": pil}`."""
    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    parts = [
        part for one in messages if isinstance(one["content"], list) for part in one["content"]
    ]
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    pixels = {}
    if images:
        marker, replacements, pixels = oracle_expansion(folder, images, **processor_kwargs)
        first, *rest = text.split(marker)
        text = first + "".join(map("".join, zip(replacements, rest, strict=True)))
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    inputs = {"input_ids": ids, **pixels}
    if config.model_type not in ("idefics3", "smolvlm"):
        name = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == IMAGE_TOKEN).long()
    return inputs


def oracle_expansion(folder, images, **processor_kwargs):
    """The marker, what transformers' processor puts in its place for each image, and the pixels.

    Most of those processors cannot be made without torchvision, so their methods are borrowed.
    """
    kind = json.loads(Path(folder, "config.json").read_text())["model_type"]
    settings = json.loads(Path(folder, "preprocessor_config.json").read_text()) | processor_kwargs
    name = settings.pop("image_processor_type").removesuffix("Fast")
    options = {}
    if kind == "gemma4_unified":
        # Its own image processor needs torchvision. It joins the patches that Gemma 4 pools.
        settings["patch_size"] *= settings["pooling_kernel_size"]
        settings["pooling_kernel_size"] = 1
    processor = getattr(transformers, f"{name}Pil")(**settings)
    if kind in ("idefics3", "smolvlm"):
        whole, marker, options = "Idefics3Processor", "<image>", {"return_row_col_info": True}
        own = SimpleNamespace(
            image_token=marker,
            fake_image_token="<fake_token_around_image>",
            global_image_tag="<global-img>",
            image_seq_len=4,
        )
    elif kind == "gemma3":
        whole, marker = "Gemma3Processor", "<start_of_image>"
        sequence = f"\n\n{marker}{'<image_soft_token>' * 16}<end_of_image>\n\n"
        own = SimpleNamespace(full_image_sequence=sequence)
    elif kind.startswith("gemma4"):
        whole, marker = "Gemma4Processor", "<|image|>"
        own = SimpleNamespace(image_token=marker, boi_token="<|image>", eoi_token="<image|>")
    else:
        whole, marker = "Qwen3VLProcessor", "<|image_pad|>"
        own = SimpleNamespace(image_token=marker, image_processor=processor)
    pixels = dict(processor(images, return_tensors="pt", **options))
    replace = getattr(transformers, whole).replace_image_token
    replacements = [replace(own, pixels, index) for index in range(len(images))]
    for extra in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        pixels.pop(extra, None)
    return marker, replacements, pixels


@torch.no_grad()
def oracle_image_logprobs(model, inputs, reply_ids=()):
    """Row `p` holds the logprobs of the token after position `p`, of `inputs` and then the reply.

    transformers takes every placeholder for an image's, so the reply may hold none.
    """
    reply = torch.tensor([list(reply_ids)], dtype=torch.long)
    longer = {
        name: torch.cat([ids, reply if name == "input_ids" else 0 * reply], dim=1)
        for name, ids in inputs.items()
        if name == "input_ids" or name.endswith("token_type_ids")
    }
    return model(**inputs | longer, use_cache=False).logits[0].float().log_softmax(-1)


@torch.no_grad()
def oracle_vectors(model, pixels):
    """`[levels, num_rows, hidden]`, for the pixels that `oracle_expansion` makes of one image."""
    made = model.model.get_image_features(**pixels, return_dict=True)
    levels = [made.pooler_output, *(getattr(made, "deepstack_features", None) or ())]
    return torch.stack([torch.cat(list(level)) for level in levels])
