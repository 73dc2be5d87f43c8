"""Requests with images as the router sends them, and transformers' answers to them."""

import functools
import hashlib
import itertools

import torch
from smg_grpc_proto.generated import tokenspeed_encoder_pb2, tokenspeed_encoder_pb2_grpc

from tests.rpc.client import completions
from tests.rpc.pairs import new_room
from tests.tiny_vision import IMAGE_TOKEN, oracle_inputs, picture, save_tiny_vision

TOKENS = 8
# Long enough for the page in which an image ends to be a full one.
TEXT = "What do you see in this picture?"


class Seeing:
    def __init__(self, folder, family="qwen3_vl", **config):
        self.folder = folder
        self.model = save_tiny_vision(folder, family, **config)
        self.question = functools.cache(lambda *seeds, **more: Question(self, seeds, **more))


class Question:
    """Pictures and then a text. Pictures with an even seed have 12 placeholders, others 6."""

    def __init__(self, seeing, seeds, text=TEXT):
        self.model = seeing.model
        self.pictures = [picture(seed, *((96, 64) if seed % 2 else (96, 128))) for seed in seeds]
        parts = [{"type": "image", "image": image} for image in self.pictures]
        self.messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
        self.inputs = oracle_inputs(seeing.folder, self.messages)
        self.ids = self.inputs["input_ids"][0].tolist()
        runs = itertools.groupby(enumerate(self.ids), lambda entry: entry[1] == IMAGE_TOKEN)
        places = [list(run) for is_image, run in runs if is_image]
        self.places = [{"offset": run[0][0], "length": len(run)} for run in places]

    @functools.cached_property
    def answer(self):
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": -1}
        return self.model.generate(**self.inputs, **options)[0, len(self.ids) :].tolist()

    def mm_inputs(self, protocol, pixels=True, dtype=torch.float32):
        grids, values = self.inputs["image_grid_thw"], self.inputs["pixel_values"].to(dtype)
        if protocol == "sglang":
            return pixels and {
                "pixel_values": tensor(values, "data"),
                "model_specific_tensors": _grids(grids, "data"),
                "mm_placeholders": [dict(place) for place in self.places],
                "im_token_id": IMAGE_TOKEN,
                "modalities": ["image"],
                "image_data": [b"a file"] * len(grids),
            }
        parts = zip(self.pictures, values.split(grids.prod(1).tolist()), grids, strict=True)
        items = [
            {
                "modality": "IMAGE",
                "content_hash": hashlib.sha256(image.tobytes()).digest(),
                "encoder_input": tensor(part) if pixels else None,
                "model_specific_tensors": _grids(grid[None], "inline"),
                "placeholders": [dict(place)],
                "placeholder_token_id": IMAGE_TOKEN,
            }
            for (image, part, grid), place in zip(parts, self.places, strict=True)
        ]
        return {"items": items}

    def start(self, worker, pixels=True, **fields):
        fields.setdefault("mm_inputs", self.mm_inputs(worker.protocol, pixels) or None)
        return worker.start(self.ids, temperature=0, **fields)

    def ask(self, worker, **fields):
        (only,) = completions(self.start(worker, **fields))
        return only

    def start_pair(self, prefill, decode, encode_rooms=None, **fields):
        """The calls of prefill and of decode. With `encode_rooms`, neither gets the pixels."""
        fields["room"] = new_room(prefill)
        info = encode_rooms and {"encode_bootstrap_info": bootstrap_info(encode_rooms)}
        first = self.start(prefill, not encode_rooms, **info or {}, **fields)
        return first, self.start(decode, False, **fields)

    def ask_pair(self, prefill, decode, encode_rooms=None, **fields):
        first, second = self.start_pair(prefill, decode, encode_rooms, **fields)
        try:
            completions(first)
            return completions(second)
        finally:
            second.cancel()

    def encode(self, encoder, rooms=None, items=None):
        """Send each picture to an encode worker, and return their rooms."""
        rooms = rooms or [new_room(encoder) for _ in self.pictures]
        stub = tokenspeed_encoder_pb2_grpc.TokenSpeedEncoderStub(encoder.channel)
        for item, room in zip(items or self.mm_inputs("tokenspeed")["items"], rooms, strict=True):
            request = tokenspeed_encoder_pb2.EncodeRequest(
                request_id="encode",
                mm_inputs={"items": [item]},
                items=[{"bootstrap_room": room[1]}],
            )
            assert stub.Encode(request, timeout=60).accepted
        return rooms


def bootstrap_info(rooms):
    items = [
        {
            "item_index": index,
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": port,
            "bootstrap_room": room,
        }
        for index, (port, room) in enumerate(rooms)
    ]
    return {"items": items[::-1]}


def tensor(values, field="inline"):
    return {
        field: values.contiguous().view(torch.uint8).numpy().tobytes(),
        "shape": list(values.shape),
        "dtype": str(values.dtype).removeprefix("torch."),
    }


def _grids(grids, field):
    return {
        "image_grid_thw": tensor(grids, field),
        "patches_per_image": tensor(grids.prod(1), field),
    }
