"""What, besides its weights, makes a model answer as it does."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

# Fields for bookkeeping or training, and those that are known by their effect: the dtype, the
# sampling defaults, the end tokens and the tying of weights. A field that is not listed counts.
_NEUTRAL = re.compile(
    r"_.*|.*_version|architectures|auto_map|(torch_)?dtype|use_cache|return_dict"
    r"|output_(attentions|hidden_states|router_logits|scores)"
    r"|(bos|eos|pad)_token_id|tie_word_embeddings|id2label|label2id|problem_type"
    r"|initializer_range|.*dropout.*|.*_pdrop|.*_loss_coef|pretraining_tp|gradient_checkpointing"
    r"|do_sample|temperature|max_length|task_specific_params"
)


def config_facts(config: Any) -> dict[str, Any]:
    """The language model's config, without what says nothing about its replies.

    Defaults are left out, so that a field which a later transformers adds changes nothing.
    """
    text_config = config.get_text_config()
    return {
        name: value
        for name, value in json.loads(text_config.to_json_string(use_diff=False)).items()
        if not _NEUTRAL.fullmatch(name) and value != getattr(type(text_config), name, None)
    }


def vocabulary_digest(tokenizer: Any) -> str:
    """A hash of what turns generated ids into text."""
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)}
    tokens = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    facts = [[tokens[id_] for id_ in sorted(tokens)], sorted(special)]
    return hashlib.blake2b(json.dumps(facts).encode(), digest_size=16).hexdigest()
