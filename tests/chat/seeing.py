"""The text layer over real templates, for a pretended model that sees images."""

import functools
import io
import re
from types import SimpleNamespace

from tokenizers import Tokenizer

from tests.chat import real_assets
from tests.chat.support import END, Chat, small_tokenizer

_SMOL = ("<image>", "<image>", "<around>{}<tile>{}<around>")
_QWEN = ("<|image_pad|>", "<|image_pad|>", "{}{}")
_GEMMA4 = ("<|image|>", "<|image|>", "<|image>{}{}<image|>")
# A template's marker, the placeholder, and the text around an image's two runs of those.
TEMPLATES = {
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOL),
    **dict.fromkeys(("qwen3_vl", "qwen3_5_think", "qwen3.5.jinja"), _QWEN),
    "gemma3": ("<start_of_image>", "<soft>", "\n\n<start_of_image>{}{}<end_of_image>\n\n"),
    **dict.fromkeys(("gemma4", "gemma-4-e2b.jinja", "gemma-4-31b.jinja"), _GEMMA4),
}


class Sight:
    """An image has two runs of placeholders, as long as its width and its height, or eight."""

    def __init__(self, name, tokenizer):
        self.marker, self._placeholder, self._frame = TEMPLATES[name]
        self.rules = SimpleNamespace(token_id=tokenizer.convert_tokens_to_ids(self._placeholder))

    def layout(self, width, height):
        counts = min(width, 8), min(height, 8)
        text = self._frame.format(*(self._placeholder * count for count in counts))
        return SimpleNamespace(text=text, num_rows=sum(counts), grid=(height, width))


@functools.cache
def seeing_tokenizer(name):
    small = small_tokenizer(name)
    backend = Tokenizer.from_str(small.backend_tokenizer.to_str())
    backend.add_special_tokens(re.findall("<[^<>]+>", "".join(TEMPLATES[name])))
    return real_assets.wrap(backend, small.chat_template, eos_token=END, bos_token=END)


def seeing_chat(name="qwen3_vl", **settings):
    tokenizer = seeing_tokenizer(name)
    chat = Chat(tokenizer, sight=Sight(name, tokenizer), **settings)
    chat.sight = Sight(name, tokenizer)
    return chat


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def image(source, **fields):
    return {"type": "image", "image": source, **fields}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}
