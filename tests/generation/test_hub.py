"""Downloads, from a stand-in for the hub on a loopback port."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from generation import tiny

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path, files = self.path.partition("?")[0], self.server.files
        name = path.rpartition("/")[2]
        self.server.requests.append(name)
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        if "/owner/tiny/" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in path:
            listing = [{"type": "file", "path": f, "size": len(files[f]), "oid": f} for f in files]
            body = json.dumps(listing).encode()
        elif name in self.server.refused:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif name in files:
            body = files[name]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        else:
            status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    tiny.write_scripted_model(tmp_path / "tiny", [b"Hello", tiny.EOS])
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {file.name: file.read_bytes() for file in (tmp_path / "tiny").iterdir()}
    server.files |= {"pytorch_model.bin": b"unwanted", "consolidated.safetensors": b"unwanted"}
    server.requests, server.refused = [], set()
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("HF_", "HUGGING")) and not name.upper().endswith("_PROXY")
    }
    environment |= {
        "HF_HOME": str(tmp_path / "cache"),
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def generate(name, **variables):
        command = [sys.executable, "-m", "lazulite", "generate", "--model", name, "-p", "Hi"]
        return subprocess.run(command, env=environment | variables, capture_output=True, text=True)

    server.generate = generate
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_download_resumes_and_then_needs_no_network(hub):
    hub.refused = {"model.safetensors"}
    broken_off = hub.generate("owner/tiny")
    assert broken_off.returncode == 1
    assert "owner/tiny is gated" in broken_off.stderr

    hub.refused = set()
    first = hub.generate("owner/tiny")
    assert first.stdout == "Hello\n"
    assert first.stderr.startswith("Downloading owner/tiny\n")
    assert not {"pytorch_model.bin", "consolidated.safetensors"} & set(hub.requests)

    hub.requests.clear()
    again = hub.generate("owner/tiny", PYTHONPROFILEIMPORTTIME="1")
    assert (again.stdout, hub.requests) == ("Hello\n", [])
    imported = {line.rpartition("|")[2].strip() for line in again.stderr.splitlines()}
    assert "tokenizers" in imported
    assert not imported & {"numpy", "sentencepiece", "gguf", "rich", "huggingface_hub.hf_api"}


def test_a_model_that_cannot_be_had_gets_one_line(hub):
    unknown = hub.generate("owner/other")
    assert unknown.returncode == 1
    assert unknown.stderr.startswith("Error: owner/other is neither a path here nor a model")
    assert unknown.stderr.count("\n") == 1

    hub.requests.clear()
    assert "Unset HF_HUB_OFFLINE" in hub.generate("owner/tiny", HF_HUB_OFFLINE="1").stderr
    assert hub.requests == []
