"""An image file's bytes, from a data URL, the disk or a server."""

from __future__ import annotations

import asyncio
import base64
import os
import reprlib
import stat
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...errors import InvalidRequestError
from .. import limits

_MOST_REDIRECTS = 5
_SHORT = reprlib.Repr()
_SHORT.maxstring = 200


def read_file(source: bytes | os.PathLike[str] | str, *, is_base64: bool, fetch: bool) -> bytes:
    """`fetch` says whether a string may name a URL or a file."""
    if isinstance(source, os.PathLike):
        data = _from_disk(Path(source))
    elif isinstance(source, bytes):
        data = _from_base64(source.decode("latin-1")) if is_base64 else source
    elif is_data_url(source):
        data = _from_data_url(source)
    elif is_base64:
        data = _from_base64(source)
    elif not fetch:
        raise InvalidRequestError(
            f"{_SHORT.repr(source)} is not read, since a URL or a file name in a string may come "
            "from data that you did not write. Give a pathlib.Path, bytes or a data URL, or load "
            "the model with fetch_images=True."
        )
    elif source.lower().startswith(("http://", "https://")):
        data = _from_server(source)
    elif "://" in source:
        raise InvalidRequestError(f"{_SHORT.repr(source)} is not an http(s) URL or a file name.")
    else:
        data = _from_disk(Path(source))
    _check_size(len(data))
    return data


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def _check_size(size: int) -> None:
    if size > limits.MAX_IMAGE_BYTES:
        raise InvalidRequestError(
            f"The file is larger than the limit of {limits.MAX_IMAGE_BYTES:,} bytes."
        )


def _from_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.lower().startswith(("data:video/", "data:audio/")):
        raise InvalidRequestError("Video and audio are not supported.")
    if not header.lower().endswith(";base64"):
        raise InvalidRequestError("A data URL must begin like 'data:image/png;base64,'.")
    return _from_base64(urllib.parse.unquote(payload))


def _from_base64(text: str) -> bytes:
    _check_size(len(text) // 2)  # The exact size is checked once it is known.
    try:
        # Some tools write the alphabet that is meant for URLs, or leave the padding out.
        return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
    except ValueError as error:
        raise InvalidRequestError(f"Its base64 text is damaged: {error}.") from None


def _from_disk(path: Path) -> bytes:
    try:
        status = path.expanduser().stat()
        # Reading a pipe or a device may never end.
        if stat.S_ISREG(status.st_mode):
            with path.expanduser().open("rb") as file:
                return file.read(min(status.st_size, limits.MAX_IMAGE_BYTES + 1))
        reason: object = "it is not a regular file"
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
    raise InvalidRequestError(f"{_SHORT.repr(str(path))} cannot be read: {reason}.")


def _from_server(url: str) -> bytes:
    import httpx

    # A blocking client limits each read, but not their sum, so this uses the asynchronous one. It
    # gets a thread of its own, since the caller's may be running an event loop.
    download = asyncio.wait_for(_download(url), limits.MAX_FETCH_SECONDS)
    with ThreadPoolExecutor(1, "inproc-llm-fetch") as thread:
        try:
            return thread.submit(asyncio.run, download).result()
        except InvalidRequestError as error:
            reason = str(error)
        except TimeoutError:
            reason = f"It took longer than the limit of {limits.MAX_FETCH_SECONDS} seconds."
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, ExceptionGroup) as error:
            reason = f"{error!r}."
    raise InvalidRequestError(f"{_SHORT.repr(url)} cannot be fetched. {reason}")


async def _download(url: str) -> bytes:
    import httpx

    # Unpacking a body, or reading a redirect's as the client would, could pass the limit on size.
    headers = {"Accept-Encoding": "identity", "User-Agent": "inproc-llm"}
    async with httpx.AsyncClient(headers=headers, timeout=None) as client:
        response = await client.send(client.build_request("GET", url), stream=True)
        for _ in range(_MOST_REDIRECTS):
            if response.next_request is not None:
                await response.aclose()
                response = await client.send(response.next_request, stream=True)
        if not response.is_success:
            status = f"{response.status_code} {response.reason_phrase}"
            raise InvalidRequestError(f"The server answered {status}.")
        data = bytearray()
        async for chunk in response.aiter_raw():
            data += chunk
            _check_size(len(data))
    return bytes(data)
