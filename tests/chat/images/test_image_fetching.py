"""URLs and file names in strings are read only on request, and within limits."""

import asyncio
import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from inproc_llm import InvalidRequestError
from inproc_llm.chat import limits
from tests.chat.seeing import image, saved, seeing_chat, user
from tests.tiny_vision import save_tiny_vision

PNG = saved(Image.new("RGB", (3, 2), "red"))
OK = b"HTTP/1.0 200 OK\r\n"
MOVED = b"HTTP/1.0 302 Found\r\nLocation: %s\r\n\r\n"
# How an answer begins, what then follows for ever, and the seconds between the repeats.
ANSWERS = {
    "/image": (OK + b"\r\n" + PNG, b"", 0),
    "/moved": (MOVED % b"/image", b"x" * 1000, 0.01),
    "/circle": (MOVED % b"/circle", b"", 0),
    "/gone": (b"HTTP/1.0 404 Not Found\r\n\r\n", b"", 0),
    "/page": (OK + b"\r\n<html>", b"", 0),
    "/cut": (OK + b"Content-Length: 999\r\n\r\n" + PNG, b"", 0),
    "/endless": (OK + b"\r\n", b"x" * 10_000, 0),
    "/slow-body": (OK + b"\r\n", b"x", 0.01),
    "/slow-headers": (OK + b"Name: ", b"x", 0.01),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        start, repeated, pause = ANSWERS[self.path]
        with contextlib.suppress(OSError):
            self.wfile.write(start)
            while repeated:
                self.wfile.write(repeated)
                time.sleep(pause)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def fetched(source, fetch_images=True):
    [placed] = seeing_chat(fetch_images=fetch_images).prompt([user(image(source))]).images
    return placed.picture.file


def test_nothing_is_fetched_unless_that_is_turned_on(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for source in (f"{server.url}/image", str(tmp_path / "a.png")):
        with pytest.raises(InvalidRequestError, match="fetch_images=True"):
            fetched(source, fetch_images=False)
    assert server.asked == []
    assert fetched(f"{server.url}/image") == fetched(str(tmp_path / "a.png")) == PNG
    with pytest.raises(InvalidRequestError, match=r"not an http\(s\) URL"):
        fetched((tmp_path / "a.png").as_uri())


def test_a_batch_fetches_its_rows_and_a_dead_link_fails_alone(server, make_llm, tmp_path):
    save_tiny_vision(tmp_path, "idefics3")
    llm = make_llm(tmp_path, fetch_images=True)
    rows = [[user(image(source))] for source in (PNG, f"{server.url}/gone", f"{server.url}/image")]
    given, dead, linked = llm.sync.chat_batch(rows, max_tokens=4, return_exceptions=True)
    assert linked.token_ids == given.token_ids and llm.stats().images_encoded == 1
    assert isinstance(dead, InvalidRequestError) and "404" in str(dead)
    assert linked.messages[0] == rows[2][0]
    assert sorted(server.asked) == ["/gone", "/image"]


def test_a_redirect_is_followed_without_its_body_also_inside_an_event_loop(server):
    async def inside():
        return fetched(f"{server.url}/moved")

    assert asyncio.run(inside()) == PNG


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/gone", "answered 404 Not Found"),
        ("/circle", "answered 302"),
        ("/page", "not a PNG"),
        ("/cut", "cannot be fetched"),
        ("/endless", "larger than the limit"),
        ("/slow-body", "longer than the limit"),
        ("/slow-headers", "longer than the limit"),
    ],
)
def test_a_bad_answer_gets_a_clear_error(server, monkeypatch, path, message):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 100_000)
    if "slow" in path:
        monkeypatch.setattr(limits, "MAX_FETCH_SECONDS", 0.2)
    with pytest.raises(InvalidRequestError, match=message):
        fetched(server.url + path)
