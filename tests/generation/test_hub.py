"""Downloads, from a stand-in for the hub on a loopback port."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import gguf
import pytest
from generation import tiny

import lazulite
from lazulite.convert import convert
from lazulite.formats.adapters import read_adapter
from lazulite.formats.downloads import list_models, pull_model, remove_model
from lazulite.formats.sources import locate_model

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        revision, _, name = re.split("/resolve/|/tree/|$", path)[1].partition("/")
        revision, name = unquote(revision), unquote(name)
        commits = {"main": COMMIT, COMMIT: COMMIT} | self.server.branches
        commit = commits.get(revision, revision)
        files = self.server.other_commits.get(commit, self.server.files)
        self.server.requests.append(name)
        status, headers, body = 200, {"X-Repo-Commit": commit}, b""
        if not re.search("/owner/(tiny|copy)/", path):
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif commit not in commits.values():
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/tree/" in path:
            listing = [{"type": "file", "path": f, "size": len(files[f]), "oid": f} for f in files]
            body = json.dumps(listing).encode()
        elif name in self.server.refused:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif name in files:
            body = files[name]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            if end := self.headers.get("Range", "").partition("-")[2]:
                status, body = 206, body[: int(end) + 1]
            elif self.command == "GET":
                self.server.downloads.append(name)
        else:
            status, headers = 404, headers | {"X-Error-Code": "EntryNotFound"}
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
    server.requests, server.downloads, server.refused = [], [], set()
    server.branches, server.other_commits = {}, {}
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


@pytest.fixture
def here(hub, tmp_path, monkeypatch):
    """The same hub, for calls in this process."""
    from huggingface_hub import constants, hf_api

    endpoint = f"http://127.0.0.1:{hub.server_port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache/hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    hub.go_offline = lambda offline=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    hub.go_offline(False)
    return hub


def cache_as_another_program(*files):
    from huggingface_hub import hf_hub_download

    return [hf_hub_download("owner/tiny", file) for file in files]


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


@pytest.mark.parametrize(
    "lacking", ["chat_template.jinja", "tokenizer_config.json", "generation_config.json"]
)
def test_what_a_cache_lacks_is_fetched_and_offline_is_an_error(here, lacking):
    here.files["tokenizer_config.json"] = b'{"eos_token": "</s>"}'
    here.files |= {"chat_template.jinja": b"own", "generation_config.json": b'{"top_k": 7}'}
    cache_as_another_program(*here.files.keys() - {lacking})
    for _ in ("with no listing in the cache", "with one"):
        here.go_offline()
        with pytest.raises(FileNotFoundError, match="Unset HF_HUB_OFFLINE"):
            lazulite.load("owner/tiny")
        here.go_offline(False)
        _, tokenizer = lazulite.load("owner/tiny")
        found = tokenizer.chat_template, tokenizer.eos_token_id, tokenizer.default_sampling.top_k
        assert found == ("own", tiny.EOS, 7)
        (locate_model("owner/tiny") / lacking).unlink()
    assert here.downloads.count("model.safetensors") == 1


def test_named_templates_are_fetched(here):
    here.files["additional_chat_templates/tool_use.jinja"] = b"tools"
    assert (locate_model("owner/tiny") / "additional_chat_templates/tool_use.jinja").exists()


@pytest.mark.parametrize("evidence", ["absences", "listing"])
def test_a_whole_cache_of_another_program_serves_offline(here, evidence, tmp_path):
    from huggingface_hub import errors, snapshot_download

    if evidence == "listing":
        snapshot_download("owner/tiny", revision=COMMIT)
    else:
        with pytest.raises(errors.EntryNotFoundError):
            cache_as_another_program("generation_config.json")
    cache_as_another_program(*here.files)
    here.go_offline()
    assert lazulite.generate(*lazulite.load("owner/tiny"), "Hi") == "Hello"


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "rwkv"},
        {"rope_scaling": {"rope_type": "longrope"}},
        {"quantization_config": {"quant_method": "bitsandbytes"}},
        {"is_causal": False},
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights(here, changes, tmp_path):
    here.files["config.json"] = json.dumps(tiny.CONFIG | changes).encode()
    for use in (lazulite.load, lambda name: convert(name, tmp_path / "out")):
        with pytest.raises(ValueError, match=r"config\.json of owner/tiny.* sets"):
            use("owner/tiny")
    assert here.downloads == ["config.json"]


def test_a_gguf_file_that_cannot_run_is_refused_from_its_first_bytes(here, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "other.gguf", "bloom")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    here.files = {"other.gguf": (tmp_path / "other.gguf").read_bytes() + bytes(100_000)}
    with pytest.raises(ValueError, match=r'architecture to "bloom", but only .*llama'):
        lazulite.load("owner/tiny")
    assert here.downloads == []


def test_a_name_means_one_gguf_file_whatever_is_cached(here, tmp_path):
    model = convert(tmp_path / "tiny", tmp_path / "a.gguf").path.read_bytes()
    here.files = {"tiny-Q4_K_M.gguf": model, "tiny-Q4_K.gguf": b"1", "tiny-IQ4_K_M.gguf": b"2"}
    here.files |= {"tiny-Q8_0.gguf": b"3", "mmproj-Q4_K_M.gguf": b"4"}
    cache_as_another_program("tiny-Q8_0.gguf")
    here.go_offline()
    assert locate_model("owner/tiny:q8_0").name == "tiny-Q8_0.gguf"
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        locate_model("owner/tiny")

    here.go_offline(False)
    assert lazulite.generate(*lazulite.load("owner/tiny"), "Hi") == "Hello"
    assert here.downloads == ["tiny-Q8_0.gguf", "tiny-Q4_K_M.gguf"]
    here.requests.clear()
    assert locate_model("owner/tiny") == locate_model("owner/tiny:q4_k_m")
    assert here.requests == []
    assert locate_model("owner/tiny:Q4_K").name == "tiny-Q4_K.gguf"


def test_gguf_files_that_are_no_models_are_no_choices(here):
    here.files = {"imatrix.gguf": b"1", "mmproj-F16.gguf": b"2", "sub/tiny-Q5_0.gguf": b"3"}
    assert locate_model("owner/tiny").read_bytes() == b"3"


def test_a_choice_that_is_not_clear_is_left_to_the_user(here):
    here.files = {"small-Q4_K_M.gguf": b"1", "large-Q4_K_M.gguf": b"2"}
    cache_as_another_program("small-Q4_K_M.gguf")
    for name in ("owner/tiny", "owner/tiny:Q4_K_M"):
        with pytest.raises(FileNotFoundError, match="has 2 GGUF models"):
            locate_model(name)
    assert locate_model("owner/tiny:large-Q4_K_M").read_bytes() == b"2"


def test_a_missing_part_is_named_before_the_others_are_downloaded(here):
    index = {"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}
    del here.files["model.safetensors"]
    here.files |= {"model.safetensors.index.json": json.dumps(index).encode()}
    here.files |= {"first.safetensors": b"1"}
    here.files |= {f"tiny-Q8_0-0000{n}-of-00003.gguf": b"2" for n in (1, 3)}
    for name, missing in [("owner/tiny", "second"), ("owner/tiny:Q8_0", "tiny-Q8_0-00002-of")]:
        with pytest.raises(FileNotFoundError, match=f"owner/tiny lacks {missing}"):
            lazulite.load(name)
    assert all(name.endswith(".json") for name in here.downloads)


def add_branch(hub, name, files):
    commit = hashlib.sha1(repr(files).encode()).hexdigest()
    hub.branches[name], hub.other_commits[commit] = commit, files
    return commit


def test_a_name_takes_a_revision_a_subfolder_and_a_quantization(here):
    folder = {f"small/{name}": data for name, data in here.files.items()}
    commit = add_branch(here, "v2", folder | {"q/a-Q8_0.gguf": b"1", "q/a-Q2_K.gguf": b"2"})
    add_branch(here, "refs/pr/7", {"b-Q8_0.gguf": b"3", "ab-Q8_0.gguf": b"4"})
    for is_offline in (False, True):
        here.go_offline(is_offline)
        for name in ("tiny@v2/small", "tiny/small@v2", f"tiny@{commit}/small"):
            assert lazulite.generate(*lazulite.load(f"owner/{name}"), "Hi") == "Hello"
        assert locate_model("owner/tiny@v2/q:q2_k").read_bytes() == b"2"
        assert locate_model("owner/tiny@refs/pr/7/b-Q8_0.gguf").read_bytes() == b"3"
    assert len(here.downloads) == len(set(here.downloads))


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("owner/tiny@v9", "owner/tiny has no branch, tag or commit named v9"),
        ("owner/tiny/large", "owner/tiny has no folder large"),
        ("owner/tiny/../other", "does not exist"),
        ("owner/tiny@../../x", "does not exist"),
    ],
)
def test_a_wrong_part_of_a_name_is_named(here, name, complaint):
    with pytest.raises(FileNotFoundError, match=complaint):
        locate_model(name)


def test_an_adapter_comes_from_the_hub(here):
    saved = Path(__file__).parents[1] / "training/version1/adapter"
    add_branch(here, "lora", {file.name: file.read_bytes() for file in saved.iterdir()})
    for is_offline in (False, True):
        here.go_offline(is_offline)
        assert read_adapter("owner/tiny@lora").updates.keys() == read_adapter(saved).updates.keys()
    here.go_offline(False)
    assert (pull_model("owner/copy@lora") / "adapters.safetensors").exists()
    with pytest.raises(FileNotFoundError, match="Give it as --adapter-path"):
        lazulite.load("owner/tiny@lora")
    with pytest.raises(FileNotFoundError, match="it has no adapter_config"):
        read_adapter("owner/tiny")


def test_only_pull_looks_for_a_newer_revision(here, run):
    old = locate_model("owner/tiny")
    add_branch(here, "main", here.files | {"chat_template.jinja": b"new"})
    assert locate_model("owner/tiny") == old
    assert Path(run("pull", "owner/tiny").stdout.strip()) == locate_model("owner/tiny") != old
    assert lazulite.load("owner/tiny")[1].chat_template == "new"
    assert here.downloads.count("model.safetensors") == 1


def test_remove_touches_only_what_is_named(here, run, tmp_path, monkeypatch):
    def sizes():
        return {m["name"]: m["bytes"] for m in json.loads(run("list", "--json").stdout)["models"]}

    assert sizes() == {}
    here.files = {"a-Q8_0.gguf": b"8" * 800, "a-Q4_0.gguf": b"4" * 400}
    add_branch(here, "old", {"a-Q8_0.gguf": b"8" * 800, "a-Q4_0.gguf": b"o" * 40})
    for name in ("tiny", "copy", "tiny@old", "copy@old"):
        pull_model(f"owner/{name}:Q8_0"), pull_model(f"owner/{name}:Q4_0")
    assert sizes() == {"owner/copy": 1240, "owner/tiny": 1240}
    assert list_models()[0].gguf_files == ("a-Q4_0.gguf", "a-Q8_0.gguf")
    here.go_offline()

    assert remove_model("owner/tiny@old") == 40
    assert remove_model("owner/tiny:q4_0") == 400
    assert sizes() == {"owner/copy": 1240, "owner/tiny": 800}
    assert locate_model("owner/tiny:Q8_0").read_bytes() == b"8" * 800

    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/own").mkdir(parents=True)
    for name in ("owner/tiny:Q4_0", "owner/tin", "owner/own", "owner", "owner/tiny@..", "../x"):
        assert run("remove", name).exit_code == 1
    assert run("remove", "owner/tiny").exit_code == 0
    assert sizes() == {"owner/copy": 1240} and (tmp_path / "owner/own").exists()
