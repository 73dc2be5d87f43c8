"""Codecs over small vocabularies, and the engine's part of reading and steering a sample."""

import functools
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from inproc_llm.chat.processor import ChatProcessor
from inproc_llm.options import given_options, resolve_sampling
from tests.chat import real_assets
from tests.chat.own_templates import OWN

DATA = Path(__file__).parents[3] / "shared" / "data"
END = "<|stop_here|>"

_CONTROL = re.compile(
    r"<\|[^\s<>|]+\|?>|<\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)
# Gives tokens that straddle the markers' edges, as real vocabularies have.
_CORPUS = [
    '<tool_call>\n{"name": "dim", "arguments": {"level": 3, "room": "hall"}}\n</tool_call>\n',
    "<think>\nSix twos.\n</think>\n\n12 </think>The <think>The answer is twelve, I think.",
    "<function=dim>\n<parameter=level>\n3\n</parameter>\n</function><arg_key></arg_value>",
]
# A string with no escapes ends only at its closer together with what may follow that.
_CLOSINGS = [
    *("\n</parameter>\n<parameter=", "\n</parameter>\n</function>", "</arg_value><arg_key>"),
    *("</arg_value></tool_call>", '<|"|>,', '<|"|>}', "</think>"),
]


def function(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    spec = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": spec}


DIM = function("dim", ["level"], level={"type": "integer"}, room={"type": "string"})
LIST_ROOMS = function("list_rooms")
TOOLS = [DIM, LIST_ROOMS]


def call(name, arguments, call_id="call_7f3a9c20d1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def shared_file(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is in no package, and there is no local copy")
    return (DATA / name).read_text()


def template(name):
    if name.endswith(".jinja"):
        return shared_file(f"templates/{name}")
    return OWN.get(name) or real_assets.template(name)


@functools.cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer.to_str()


@functools.cache
def small_tokenizer(name, markers="tokens"):
    """A template over 380 tokens. Its markers are special "tokens", or plain "text"."""
    text = template(name)
    backend = Tokenizer.from_str(_trained())
    found = sorted(set(_CONTROL.findall(text))) if markers == "tokens" else []
    if name == "gptoss" and found:
        found.append("<|constrain|>")
    backend.add_special_tokens([END, *found])
    return real_assets.wrap(backend, text, eos_token=END, bos_token=END)


@dataclass
class Result:
    text: str
    reasoning: str
    calls: list
    fragments: list
    reasoning_tokens: int

    def previews(self):
        """Each previewed call's name and arguments. A name starts a call anew."""
        found = {}
        for part in self.fragments:
            name, text = (part.name, "") if part.name else found[part.index]
            found[part.index] = name, text + part.arguments
        return [(name, json.loads(text, strict=False)) for name, text in found.values()]


class Chat:
    """A codec, driven as the engine would drive it."""

    def __init__(self, tokenizer, width=None, ends=None, model_type="llama", **settings):
        self.tokenizer = tokenizer
        self.width = width or len(tokenizer) + 5
        self.end = tokenizer.eos_token_id
        self.chat_processor = ChatProcessor(
            tokenizer,
            model_type=model_type,
            logits_width=self.width,
            context=8192,
            end_token_ids=frozenset(ends or {self.end}),
            **settings,
        )

    def _options(self, options):
        given = given_options(options, chat=True)
        return given, resolve_sampling(given, {}, self.width)

    def prompt(self, messages="Hi", **options):
        return self.chat_processor.encode_chat(messages, *self._options(options))

    def text_prompt(self, prompt="Hi", **options):
        return self.chat_processor.encode_text(prompt, *self._options(options))

    def routed(self, text, structural_tag=None, reasoning_first=None, **options):
        extra = {"structural_tag": structural_tag, "reasoning_first": reasoning_first}
        return self.chat_processor.encode_rendered(self.ids(text), *self._options(options), **extra)

    def rendered(self, messages="Hi", **options):
        return self.decode(self.prompt(messages, **options).token_ids)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids):
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def read(self, prompt, output, *, cut_off=False):
        """Read `output` whole, token by token and in random chunks, which must agree."""
        ids = self.ids(output) if isinstance(output, str) else list(output)
        end = None if cut_off else self.end
        if ids and ids[-1] in prompt.end_token_ids:
            end = ids.pop()
        cuts = sorted(random.Random(len(ids)).choices(range(len(ids) + 1), k=len(ids) // 3))
        chunks = [ids[a:b] for a, b in zip([0, *cuts], [*cuts, len(ids)], strict=True)]
        whole, *others = (_read(prompt, way, end) for way in ([ids], [[t] for t in ids], chunks))
        for other in others:
            assert (other.text, other.reasoning) == (whole.text, whole.reasoning)
            assert (other.calls, other.reasoning_tokens) == (whole.calls, whole.reasoning_tokens)
        return others[0]

    def write(self, guide, text):
        """The longest tokens that the guide allows for `text`, or None if it allows none."""
        added = "|".join(map(re.escape, self.tokenizer.added_tokens_encoder))
        ids = []
        for rest in map(str.encode, re.split(f"({added})", text)):
            while rest:
                mask = guide.mask()
                fitting = (t for t, piece in self._longest_first if rest.startswith(piece))
                token = next((t for t in fitting if allows(mask, t)), None)
                if token is None:
                    return None
                guide.advance(token)
                ids.append(token)
                rest = rest[len(self._bytes[token]) :]
        return ids

    def admits(self, prompt, output):
        """Whether the guide lets the model write `output` and end."""
        guide = prompt.new_guide()
        return self.write(guide, output) is not None and allows(guide.mask(), self.end)

    def sample(self, prompt, seed, begin="", limit=400):
        """A random walk under the masks, drawn to tokens that close things. None if too long."""
        chance, guide = random.Random(seed), prompt.new_guide()
        ids = self.write(guide, begin)
        closers = [t for t, text in enumerate(self._bytes) if text[:1] in b'"]},<' and text]
        hints = list(map(self.ids, _CLOSINGS))
        template = self.chat_processor.chat_template or ""
        fitting = [
            h for h, text in zip(hints, _CLOSINGS, strict=True) if text[:5].strip() in template
        ]
        planned = []
        while len(ids) < limit:
            mask = guide.mask()
            legal = [t for t in range(self.width) if allows(mask, t)]
            if not planned and len(legal) > 100 and chance.random() < 0.3:
                planned = list(chance.choice([hint for hint in hints if hint in fitting] or hints))
            wanted = [t for t in (*closers, *prompt.end_token_ids) if allows(mask, t)]
            token = planned.pop(0) if planned else None
            if token is None or not allows(mask, token):
                token = chance.choice(wanted if wanted and chance.random() < 0.4 else legal)
            ids.append(token)
            if token in prompt.end_token_ids:
                return ids
            guide.advance(token)
        return None

    @functools.cached_property
    def _bytes(self):
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        added = self.tokenizer.added_tokens_decoder
        pieces = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
        return [
            piece.encode() if token in added else bytes(map(byte_of.get, piece))
            for token, piece in enumerate(pieces)
        ]

    @functools.cached_property
    def _longest_first(self):
        return sorted(enumerate(self._bytes), key=lambda pair: -len(pair[1]))


@functools.cache
def small_chat(name, markers="tokens", chat_format="auto"):
    return Chat(small_tokenizer(name, markers), chat_format=chat_format)


def allows(mask, token):
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


def _read(prompt, chunks, end):
    reader = prompt.new_reader()
    pieces = [*map(reader.feed, chunks), reader.finish(end)]
    return Result(
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        [(made.name, made.arguments) for piece in pieces for made in piece.tool_calls],
        [fragment for piece in pieces for fragment in piece.fragments],
        reader.reasoning_tokens,
    )
