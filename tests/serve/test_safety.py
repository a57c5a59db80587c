"""Guards, limits, clients that misbehave, and shutting down."""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from generation import tiny
from serve import soak
from serve.calling import begin, call, command, connect, events, metric, wait_until

from lazulite.cli import main
from lazulite.engine import Engine
from lazulite.serve import Server, app, limits, planning
from lazulite.serve import server as server_module

SHORT = {"prompt": "Hi", "max_tokens": 2}
ENDLESS = {"prompt": "Hi", "max_tokens": 10**6, "ignore_eos": True}
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A model whose replies can go on for longer than any test."""
    folder = tmp_path_factory.mktemp("roomy")
    return tiny.write_model(folder, max_position_embeddings=10**6, num_hidden_layers=1)


@pytest.fixture(scope="module")
def locked(roomy, tmp_path_factory):
    page = tmp_path_factory.mktemp("page")
    (page / "index.html").write_text("<p>Hello")
    (page / "chat.js").write_text("1")
    access = {"allow_origins": ["https://app.example"], "allow_hosts": ["llm.example"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app, "PAGE", page)
        with Server(roomy, port=0, api_key="secret", **access) as server:
            yield server.url


@pytest.fixture
def narrow(roomy):
    """It has one row, and room for one more reply to wait."""
    with Server(roomy, port=0, parallel=1, max_queue=1, drain_seconds=0) as server:
        yield server.url


def running(url):
    return metric(url, "lazulite_requests_running"), metric(url, "lazulite_requests_waiting")


def test_every_route_but_health_and_the_page_needs_the_key(locked):
    posts = ("chat/completions", "completions", "responses", "embeddings", "rerank", "messages")
    wrong = (
        {},
        {"Authorization": "Bearer secre"},
        {"x-api-key": "sécret"},
        {"Authorization": "secret"},
    )
    for headers in wrong:
        assert {call(locked, f"/v1/{path}", SHORT, headers)[0] for path in posts} == {401}
        gets = ("/v1/models", "/metrics", "/health/../metrics", "/app.py")
        assert {call(locked, path, None, headers)[0] for path in gets} == {401}
    assert call(locked, "/v1/messages", SHORT)[1]["error"]["type"] == "authentication_error"
    for headers in (KEY, {"x-api-key": "secret"}):
        assert call(locked, "/v1/completions", SHORT, headers)[0] == 200
    assert call(locked, "/health") == (200, {"status": "ok"})


def test_the_page_is_served_under_a_strict_policy(locked):
    for path, kind in (("/", "text/html"), ("/chat.js", "javascript")):
        with contextlib.closing(begin(locked, path)) as connection:
            response = connection.getresponse()
        assert response.status == 200 and kind in response.getheader("content-type")
        assert response.getheader("content-security-policy").startswith("default-src 'none'")


def test_a_foreign_origin_or_host_is_refused(locked):
    def status(**headers):
        return call(locked, "/v1/completions", SHORT, KEY | headers)[0]

    for origin in (
        "https://other.example",
        "null",
        "http://localhost:1",
        "https://app.example.org",
    ):
        assert status(Origin=origin) == 403
    for host in (
        "other.example",
        "localhost.other.example",
        "localhost@other.example",
        "192.0.2.1",
    ):
        assert status(Host=host, Origin=f"http://{host}") == 403
    assert status(Origin=locked) == status(Origin="https://app.example") == 200
    assert {status(Host=host) for host in ("LLM.example:443", "localhost:1", "[::1]:1")} == {200}


def test_an_allowed_origin_passes_its_preflight_without_the_key(locked):
    asked = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    with contextlib.closing(connect(locked)) as connection:
        connection.request("OPTIONS", "/v1/messages", headers=asked)
        response = connection.getresponse()
    assert response.status == 200
    assert response.getheader("access-control-allow-origin") == "https://app.example"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--host", ""], "needs a key"),
        (["--allow-origin", "*"], "needs --api-key"),
        (["--allow-origin", "app.example"], "is no origin"),
        (["--api-key", "two words"], "no spaces"),
        (["--max-memory", "lots"], "is no size"),
        (["--adapter", "path"], "NAME=PATH"),
    ],
)
def test_unsafe_or_wrong_flags_are_refused_before_it_listens(flags, cause, monkeypatch):
    monkeypatch.delenv("LAZULITE_API_KEY", raising=False)
    monkeypatch.setattr(server_module, "_listen", lambda *_: pytest.fail("It listened."))
    result = CliRunner().invoke(main, ["serve", "--model", "none", *flags])
    assert result.exit_code and cause in result.stderr


def test_a_port_that_is_taken_is_named(server, roomy):
    port = int(server.url.rpartition(":")[2])
    with (
        pytest.raises(OSError, match=f"port {port}: Address already in use"),
        Server(roomy, port=port),
    ):
        pass


def test_health_fails_until_the_models_have_loaded(roomy, monkeypatch):
    server, statuses = Server(roomy, port=0), []
    monkeypatch.setattr(
        Engine, "warm_up", lambda _: statuses.append(call(server.url, "/health")[0])
    )
    with server:
        assert [*statuses, call(server.url, "/health")[0]] == [503, 200]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}', b'{"prompt": [-1]}'],
    ids=len,
)
def test_a_body_that_is_not_a_request_is_a_400(server, body):
    status, answer = call(server.url, "/v1/completions", body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")


def test_other_paths_and_methods_have_the_protocols_errors(server):
    assert call(server.url, "/v1/nothing")[1]["error"]["message"] == "Not Found: GET /v1/nothing"
    assert call(server.url, "/v1/messages")[0] == 405


def test_a_large_body_is_refused_before_it_has_arrived(server, monkeypatch):
    assert call(server.url, "/v1/completions", b"", {"Content-Length": str(10**12)})[0] == 413
    monkeypatch.setattr(limits, "BODY_BYTES", 100)
    with contextlib.closing(connect(server.url)) as connection:
        connection.request("POST", "/v1/completions", iter([b" " * 60] * 2))
        assert connection.getresponse().status == 413


def test_a_request_that_never_arrives_is_dropped(server, monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.05)
    assert call(server.url, "/v1/completions", b"{", {"Content-Length": "9"})[0] == 408
    with contextlib.closing(connect(server.url)) as connection:
        connection.send(b"POST /v1/compl")
        assert connection.sock.recv(1) == b""


def test_a_full_queue_refuses_and_clients_that_leave_free_it(narrow):
    streaming = begin(narrow, "/v1/completions", ENDLESS | {"stream": True})
    wait_until(lambda: running(narrow) == (1, 0))
    waiting = begin(narrow, "/v1/completions", ENDLESS)
    wait_until(lambda: running(narrow) == (1, 1))
    status, answer = call(narrow, "/v1/completions", SHORT)
    assert (status, answer["error"]["code"]) == (429, "queue_full")
    streaming.close()
    wait_until(lambda: running(narrow) == (1, 0))
    waiting.close()
    wait_until(lambda: running(narrow) == (0, 0))
    assert call(narrow, "/v1/completions", SHORT)[0] == 200


def test_a_client_that_does_not_read_holds_up_no_other(narrow, monkeypatch):
    monkeypatch.setattr(limits, "UNSENT_BYTES", 1000)
    wordy = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
    body = wordy | {"ignore_eos": True, "stream": True}
    with contextlib.closing(begin(narrow, "/v1/chat/completions", body)) as connection:
        response = connection.getresponse()
        assert call(narrow, "/v1/completions", SHORT)[0] == 200
        assert "too far behind" in events(response.read().decode())[-1]["error"]["message"]


def test_a_request_that_is_slow_to_prepare_holds_up_no_other(server, monkeypatch):
    started, finished = threading.Event(), threading.Event()

    def slow(*_, **__):
        started.set()
        assert finished.wait(60)
        raise ValueError("At last.")

    monkeypatch.setattr(planning, "write_prompt", slow)
    with ThreadPoolExecutor() as pool:
        body = {"messages": [{"role": "user", "content": "Hi"}]}
        answer = pool.submit(call, server.url, "/v1/chat/completions", body)
        assert started.wait(60) and call(server.url, "/v1/completions", SHORT)[0] == 200
        finished.set()
        assert answer.result()[0] == 400


def test_the_server_outlives_a_step_that_fails(narrow, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda _: int("a bug"))
        status, answer = call(narrow, "/v1/completions", SHORT)
    assert (status, answer["error"]["type"]) == (500, "server_error")
    assert call(narrow, "/v1/completions", SHORT)[0] == 200


def test_the_memory_limit_shortens_the_context(roomy):
    with Server(roomy, port=0, max_memory=200_000) as server:
        context = call(server.url, "/v1/models")[1]["data"][0]["max_model_len"]
        status, answer = call(server.url, "/v1/completions", {"prompt": "a" * 5000})
        assert status == 400 and f"5001 tokens > {context - 1}" in answer["error"]["message"]
        assert (
            call(server.url, "/v1/completions", SHORT | {"prompt": "a" * (context - 9), "n": 4})[0]
            == 200
        )
        assert 0 < metric(server.url, "lazulite_cache_bytes") <= 200_000


def test_a_reply_that_outlasts_the_drain_ends_with_an_error(roomy):
    with Server(roomy, port=0, drain_seconds=0) as server:
        connection = begin(server.url, "/v1/completions", ENDLESS | {"stream": True})
        response = connection.getresponse()
    with contextlib.closing(connection):
        assert "shut down" in events(response.read().decode())[-1]["error"]["message"]


def test_sigterm_drains_and_no_prompt_is_logged(roomy):
    body = ENDLESS | {"prompt": "my secret", "max_tokens": 1000, "stream": True}
    with command("--model", f"tiny={roomy}", "--max-memory", "64MiB") as (process, url):
        assert call(url, "/v1/completions", body | {"seed": "my secret"})[0] == 400
        with contextlib.closing(
            begin(url, "/v1/completions", body | {"model": "tiny"})
        ) as connection:
            response = connection.getresponse()
            process.send_signal(signal.SIGTERM)
            text = response.read().decode()
        assert events(text)[-1]["choices"][0]["finish_reason"] == "length"
        assert text.endswith("data: [DONE]\n\n")
        assert process.wait(60) == 0
        assert "secret" not in process.stderr.read()


def test_a_short_soak_has_no_wrong_reply(tmp_path):
    models, adapters = soak.write_models(tmp_path)
    with Server(models, adapters=adapters, port=0, dtype="bfloat16") as server:
        cases = soak.cases_for(server.url, tmp_path, count=18)
        outcomes = soak.run(server.url, cases, requests=100, clients=16)
        wait_until(lambda: running(server.url) == (0, 0))
    assert outcomes.keys() == {"right", "left"}, json.dumps(outcomes)
