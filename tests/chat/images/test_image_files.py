"""Images as users have them give the clean file's pixels, and bad ones a clear error."""

import base64
import io
import json
import os
import pickle
import random
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image

from inproc_llm import InvalidRequestError
from inproc_llm.chat import limits
from inproc_llm.utils.snapshots import snapshot
from tests.chat.seeing import image, saved, seeing_chat, text, user

CLEAN = Image.frombytes("RGB", (12, 8), random.Random(0).randbytes(12 * 8 * 3))
GREY = CLEAN.convert("L")
PNG = saved(CLEAN)
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"


@pytest.fixture(scope="module")
def chat():
    return seeing_chat()


def read(chat, part):
    [placed] = chat.prompt([user(part)]).images
    return placed.picture


def assert_shows(chat, part, clean):
    picture = read(chat, part)
    decoded = picture.decode()
    assert (decoded.mode, decoded.size) == ("RGB", clean.size)
    assert decoded.tobytes() == clean.convert("RGB").tobytes()
    assert picture.digest == read(chat, image(saved(clean))).digest


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def raw_png(size, depth, colour_type, rows):
    """A PNG that Pillow would not write."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    return PNG[:8] + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


def test_every_way_to_write_an_image_gives_the_same_one(chat, tmp_path):
    path = tmp_path / "no extension"
    path.write_bytes(PNG)
    with Image.open(path) as opened:
        sources = [CLEAN, opened, PNG, bytearray(PNG), memoryview(PNG), path, URL]
        sources += [{"bytes": PNG, "path": "gone.png"}, {"bytes": None, "path": path}]
        parts = [
            *map(image, sources),
            {"type": "image", "url": URL.replace("+", "%2B"), "text": None},
            {"type": "image", "path": path},
            {"type": "image", "bytes": PNG, "path": "gone.png"},
            {"type": "image", "base64": base64.encodebytes(PNG).decode()},
            {"type": "image", "base64": base64.urlsafe_b64encode(PNG).rstrip(b"=")},
            {"type": "image_url", "image_url": URL},
            {"type": "image_url", "image_url": {"url": URL, "detail": "high"}},
            {"type": "input_image", "image_url": URL, "detail": "auto", "file_id": None},
        ]
        for part in parts:
            assert_shows(chat, part, CLEAN)


def test_conversations_come_back_from_a_parquet_file(chat, tmp_path):
    messages = [user(image({"bytes": PNG, "path": "a.png"}), text("What?"))]
    pd.DataFrame({"messages": [messages]}).to_parquet(tmp_path / "rows.parquet")
    [cell] = pd.read_parquet(tmp_path / "rows.parquet")["messages"]
    ours, clean = chat.prompt(cell), chat.prompt([user(image(CLEAN), text("What?"))])
    assert ours.token_ids == clean.token_ids
    assert ours.images[0].picture.digest == clean.images[0].picture.digest


def test_files_of_every_kind_give_the_clean_pixels(chat):
    deep = np.asarray(GREY).astype(np.uint16) * 257
    colours = (np.asarray(CLEAN).astype(np.uint16) * 257).astype(">u2")
    palette = CLEAN.quantize(96)
    files = [
        *((saved(CLEAN, kind), CLEAN) for kind in ("BMP", "TIFF")),
        (saved(CLEAN, "WEBP", lossless=True), CLEAN),
        (saved(CLEAN.convert("RGBA")), CLEAN),
        (saved(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
        (raw_png(CLEAN.size, 16, 2, [row.tobytes() for row in colours]), CLEAN),
        *((saved(grey), GREY) for grey in (GREY, GREY.convert("LA"), Image.fromarray(deep))),
        (saved(Image.fromarray(deep.astype(">u2")), "TIFF"), GREY),
        *((saved(palette, kind), palette.convert("RGB")) for kind in ("PNG", "GIF")),
        (saved(GREY.convert("1")), GREY.convert("1").convert("L")),
    ]
    for file, clean in files:
        assert_shows(chat, image(file), clean)
    assert_shows(chat, image(Image.fromarray(deep)), GREY)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}])
def test_a_jpeg_has_its_colours(chat, mode, options):
    file = saved(Image.new("RGB", (9, 9), (200, 120, 30)).convert(mode), "JPEG", **options)
    assert read(chat, image(file)).decode().getpixel((4, 4)) == pytest.approx((200, 120, 30), abs=3)


def test_what_is_transparent_is_white(chat):
    rgba = Image.frombytes("RGBA", (3, 1), bytes([0, 0, 0, 0, 0, 0, 0, 255, 255, 0, 0, 128]))
    clean = Image.frombytes("RGB", (3, 1), bytes([255, 255, 255, 0, 0, 0, 255, 127, 127]))
    for source in (rgba, saved(rgba), saved(rgba.quantize()), saved(rgba, "WEBP", lossless=True)):
        assert_shows(chat, image(source), clean)
    keyed = saved(Image.fromarray(np.array([[0, 2570]], np.uint16)), transparency=2570)
    assert_shows(chat, image(keyed), Image.frombytes("L", (2, 1), b"\0\xff"))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(chat, kind, tmp_path):
    sideways = Image.fromarray(np.rot90(np.asarray(CLEAN)))
    (tmp_path / "a").write_bytes(saved(sideways, kind, exif=turned(6), lossless=True))
    with Image.open(tmp_path / "a") as opened:
        assert_shows(chat, image(tmp_path / "a"), CLEAN)
        assert_shows(chat, image(opened), CLEAN)
        opened.load()
        assert_shows(chat, image(opened), CLEAN)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_turned_as_its_tag_says(chat, orientation):
    file = saved(CLEAN, "JPEG", exif=turned(orientation))
    rows = np.asarray(Image.open(io.BytesIO(file)))
    rows = rows.swapaxes(0, 1) if orientation > 4 else rows
    down, across = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    assert_shows(chat, image(file), Image.fromarray(rows[::down, ::across]))


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_faulty_tags_do_not_spoil_good_pixels(chat, kind):
    # The rotation, and a resolution that is text where it should be a fraction.
    tags = struct.pack(">HHIH2x", 274, 3, 1, 6) + struct.pack(">HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + tags + bytes(4)
    sideways = Image.fromarray(np.rot90(np.asarray(CLEAN)))
    assert_shows(chat, image(saved(sideways, kind, exif=exif, lossless=True)), CLEAN)
    assert_shows(chat, image(saved(CLEAN, kind, exif=b"Exif\0\0nonsense", lossless=True)), CLEAN)


def test_a_cameras_jpeg_with_a_second_frame_is_its_first(chat):
    file = saved(CLEAN, "MPO", save_all=True, append_images=[GREY], exif=turned(6))
    assert read(chat, image(file)).layout.grid == (12, 8)


def test_low_detail_shrinks_a_large_image_and_leaves_a_small_one(chat):
    large = CLEAN.resize((1024, 600))
    low, high = (read(chat, image(large, detail=detail)) for detail in ("low", "high"))
    assert (low.decode().size, low.layout.grid) == ((512, 300), (300, 512))
    assert high.decode().size == (1024, 600) and high.digest != low.digest
    assert_shows(chat, image(PNG, detail="low"), CLEAN)


def test_the_digest_follows_the_pixels_and_the_pixels_stay(chat, tmp_path):
    path, canvas = tmp_path / "a.png", CLEAN.copy()
    path.write_bytes(PNG)
    before = [read(chat, image(source)) for source in (path, canvas)]
    canvas.putpixel((0, 0), (1, 2, 3))
    path.write_bytes(saved(canvas))
    for old, source in zip(before, (path, canvas), strict=True):
        assert read(chat, image(source)).digest != old.digest
        assert old.decode().tobytes() == CLEAN.tobytes()
    wide, tall = (read(chat, image(Image.new("RGB", size))) for size in ((2, 3), (3, 2)))
    assert wide.digest != tall.digest


def test_a_call_copies_a_pillow_image_without_decoding_its_file(chat, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    canvas = CLEAN.copy()
    with Image.open(tmp_path / "a.png") as opened:
        parts = snapshot([image(opened), image(canvas)])
        assert opened.tile  # It is still to be decoded.
        assert opened.tobytes() == CLEAN.tobytes()
    canvas.paste("black", (0, 0, 5, 5))
    for part in parts:
        assert_shows(chat, part, CLEAN)
        assert isinstance(part["image"].content, bytes)


def test_a_pillow_image_is_the_frame_that_it_is_at(chat, tmp_path):
    CLEAN.save(tmp_path / "a.png", save_all=True, append_images=[GREY.convert("RGB")])
    with Image.open(tmp_path / "a.png") as opened:
        for frame, clean in enumerate((CLEAN, GREY)):
            opened.seek(frame)
            assert_shows(chat, image(opened), clean)


def test_one_image_is_decoded_or_saved_once_for_many_questions(monkeypatch):
    from inproc_llm.chat.images import pixels

    chat, calls = seeing_chat(), []
    for name in ("decode", "to_png"):
        real = getattr(pixels, name)
        monkeypatch.setattr(pixels, name, lambda x, f=real: calls.append(f.__name__) or f(x))
    for source in (URL, GREY) * 4:
        read(chat, image(source))
    assert calls == ["decode", "to_png"]


def test_the_conversation_keeps_its_images_for_the_next_turn(chat, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    linked = {"type": "image_url", "image_url": {"url": URL}}
    large = image(CLEAN.resize((600, 20)), detail="low")
    prompt = chat.prompt([user(linked, text("And"), image(tmp_path / "a.png"), large)])
    messages = prompt.conversation({"role": "assistant", "content": "Noise."})
    assert json.dumps(messages[0]["content"][:2]) == json.dumps([linked, text("And")])
    assert messages[0]["content"][2] == image(tmp_path / "a.png")
    assert len(repr(messages[0]["content"][3])) < 100
    pickled = pickle.dumps(messages)
    assert b"inproc_llm" not in pickled
    again = chat.prompt([*pickle.loads(pickled), user(text("Sure?"))])
    assert [(i.picture.digest, i.spans) for i in again.images] == [
        (i.picture.digest, i.spans) for i in prompt.images
    ]


def test_a_view_of_memory_and_a_folders_entry_are_kept_so_that_they_pickle(chat, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    [entry] = os.scandir(tmp_path)
    view = io.BytesIO(PNG).getbuffer()
    prompt = chat.prompt([user(image(entry), image(view), image({"bytes": view}))])
    messages = prompt.conversation({"role": "assistant", "content": "Noise."})
    kept = [image(tmp_path / "a.png"), image(PNG), image({"bytes": PNG})]
    assert pickle.loads(pickle.dumps(messages))[0]["content"] == kept
    copied = snapshot(image(view))
    view[:] = bytes(len(PNG))
    assert copied == image(PNG)


BAD_PARTS = {
    "it is damaged|It is damaged": image(PNG[:-40]),
    "is damaged, and": image(saved(CLEAN.resize((90, 90)), "JPEG")[:-200]),
    "not a PNG, JPEG": image(b"%PDF-1.7"),
    "not a PNG": image(b""),
    "not a PNG, JPEG, WebP": image(saved(CLEAN, "EPS")),
    "9,000 by 9,000 pixels": image(raw_png((9000, 9000), 8, 0, [])),
    "limit on pixels": image(raw_png((90_000, 90_000), 8, 0, [])),
    "0 by 4 pixels": image(Image.new("RGB", (0, 4))),
    "unknown range": image(Image.new("F", (2, 2))),
    "several frames": image(saved(CLEAN, "GIF", save_all=True, append_images=[GREY])),
    "base64 text is damaged": image("data:image/png;base64,é"),
    "must begin like": image("data:image/svg+xml,<svg/>"),
    "Video and audio": image("data:video/mp4;base64,AAAA"),
    "type 'video'": {"type": "video", "video": b"\0"},
    "type 'input_audio'": {"type": "input_audio", "input_audio": {}},
    "fetch_images=True": image(__file__),
    "'a.png' is not read": image({"bytes": None, "path": "a.png"}),
    "but has none": {"type": "image"},
    "has 'image' and 'url'": image(PNG, url=URL),
    "has 'file_id'": {"type": "input_image", "file_id": "file-1"},
    "'max_pixels'.*mm_processor_kwargs": image(PNG, max_pixels=4),
    "detail of .* not 'best'": image(PNG, detail="best"),
    "PIL.Image.fromarray": image(np.zeros((2, 2, 3))),
    "not of type float": image(float("nan")),
    "as a part {'type': 'image'": CLEAN,
}


@pytest.mark.parametrize("message", BAD_PARTS)
def test_a_bad_image_gets_a_clear_error(chat, message):
    with pytest.raises(InvalidRequestError, match=message) as caught:
        chat.prompt(snapshot([user(text("Look:"), BAD_PARTS[message])]))
    assert "messages" in str(caught.value) and len(str(caught.value)) < 500


def test_files_that_cannot_be_read_and_limits(chat, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "a.png").write_bytes(PNG)
    with Image.open(tmp_path / "a.png") as closed:
        pass
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", len(PNG) - 1)
    cases = [(tmp_path / "b.png", "No such file"), (tmp_path / "pipe", "not a regular file")]
    cases += [(closed, "closed before it was read")]
    cases += [(source, "larger than the limit") for source in (tmp_path / "a.png", PNG, URL)]
    for source, message in cases:
        with pytest.raises(InvalidRequestError, match=message):
            chat.prompt(snapshot([user(image(source))]))
    with pytest.raises(InvalidRequestError, match="limit of 100 images"):
        chat.prompt([user(*[image(PNG)] * 101)])


def test_an_image_does_not_count_as_text(chat, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROMPT_CHARACTERS", len(URL) - 1)
    assert_shows(chat, image(URL), CLEAN)
