"""Hub ids, through the real `huggingface_hub` client and a hub of our own on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download, snapshot_download

from inproc_llm import LLM, ModelLoadError, UnsupportedModelError
from tests.engine.loader.test_load import assert_serves, edit
from tests.tiny import save_tiny

NAME = "tests/tiny"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        paths = filter(Path.is_file, sorted(hub.folder.rglob("*")))
        files = {str(file.relative_to(hub.folder)): file.read_bytes() for file in paths}
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        commit = hashlib.sha1(repr(digests).encode()).hexdigest()
        name = unquote(re.sub(r".*/(resolve/\w+|revision)/", "", path))
        if hub.is_down:
            self.answer(503, b"")
        elif NAME not in path:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path and name not in ("main", commit):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif "/resolve/" in path and hub.is_gated:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif "/resolve/" in path and (part := self.headers["Range"]):
            first, last = map(int, re.findall(r"\d+", part))
            self.answer(206, files[name][first : last + 1])
        elif "/resolve/" in path:
            hub.downloads += [name] if self.command == "GET" else []
            self.answer(200, files[name], {"ETag": digests[name], "X-Repo-Commit": commit})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]}
                for name in files
            ]
            self.answer(200, json.dumps(tree).encode())
        else:
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode())

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = shutil.copytree(tiny_folder, tmp_path / "published")
        server.requests, server.downloads, server.is_down, server.is_gated = [], [], False, False
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_cached_model_costs_one_request_and_prints_nothing(hub, tiny_oracle, make_llm, capfd):
    (hub.folder / "pytorch_model.bin").write_text("the same weights again")
    make_llm(NAME)
    assert not any(path.endswith(".bin") for path in hub.requests)
    hub.requests.clear()
    capfd.readouterr()
    assert_serves(make_llm(NAME), tiny_oracle)
    assert len(hub.requests) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_cache_that_transformers_filled_is_warm(is_gated, hub, tiny_oracle, make_llm, capfd):
    (hub.folder / "LICENSE.txt").write_text("transformers never fetches this")
    snapshot_download(NAME, ignore_patterns="LICENSE.txt")
    hub.is_gated = is_gated
    capfd.readouterr()
    assert_serves(make_llm(NAME), tiny_oracle)
    assert capfd.readouterr() == ("", "")


def test_a_new_commit_is_fetched(hub, make_llm):
    make_llm(NAME)
    (hub.folder / "model.safetensors").unlink()
    newer = save_tiny(hub.folder, seed=1, shard_size="200KB")
    assert_serves(make_llm(NAME), newer)


def test_a_cached_model_loads_offline(hub, tiny_oracle, make_llm, monkeypatch):
    make_llm(NAME)
    hub.is_down = True
    assert_serves(make_llm(NAME), tiny_oracle)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_serves(make_llm(NAME), tiny_oracle)
    assert not hub.requests
    with pytest.raises(ModelLoadError, match=r"(?si)'tests/other' is not a folder.*offline"):
        LLM("tests/other")


def test_a_refused_models_weights_are_never_fetched(hub):
    edit(hub.folder / "config.json", quantization_config={"quant_method": "hqq"})
    with pytest.raises(UnsupportedModelError, match="hqq"):
        LLM(NAME)
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_weights_that_were_never_fetched_need_the_hub(hub):
    with pytest.raises(ValueError, match="max_context"):
        LLM(NAME, max_context=10_000)
    hub.is_down = True
    with pytest.raises(ModelLoadError, match=r"not in the local cache.*503"):
        LLM(NAME)


def test_an_unknown_name_or_revision_is_a_load_error(hub):
    with pytest.raises(ModelLoadError, match=r"'tests/other' is not a folder.*`token=`"):
        LLM("tests/other")
    with pytest.raises(ModelLoadError, match=r"(?s)could not be fetched.*Revision Not Found"):
        LLM(NAME, revision="v9")


def test_a_gated_models_new_commit_leaves_the_cached_copy_in_use(hub, tiny_oracle, make_llm):
    make_llm(NAME)
    cached = hf_hub_download(NAME, "config.json")
    (hub.folder / "README.md").write_text("The owner has pushed a commit.")
    hub.is_gated = True
    for _ in range(3):
        assert_serves(make_llm(NAME), tiny_oracle)
    assert hf_hub_download(NAME, "config.json") == cached


def test_a_new_commit_replaces_the_cached_one_only_once_its_weights_have_come(
    hub, tiny_oracle, make_llm
):
    make_llm(NAME)
    newer = save_tiny(hub.folder, seed=1)
    with pytest.raises(ValueError, match="max_context"):
        LLM(NAME, max_context=10_000)
    for is_down, oracle in ((True, tiny_oracle), (False, newer), (True, newer)):
        hub.is_down = is_down
        assert_serves(make_llm(NAME), oracle)
