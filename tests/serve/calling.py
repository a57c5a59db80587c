"""Plain HTTP to a server that a test has started."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import time

from prometheus_client.parser import text_string_to_metric_families


def connect(url):
    return http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)


def begin(url, path, body=None, headers=None):
    """A connection on which the request has been sent."""
    connection = connect(url)
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def call(url, path, body=None, headers=None):
    """The status, and the JSON or the text of the response."""
    with contextlib.closing(begin(url, path, body, headers)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(text) if is_json else text


def events(text):
    """The JSON of each event in a stream."""
    return [json.loads(data) for data in re.findall(r"^data: (\{.*)$", text, re.MULTILINE)]


def metric(url, name):
    """Its sum over all labels."""
    families = text_string_to_metric_families(call(url, "/metrics")[1])
    return sum(s.value for family in families for s in family.samples if s.name == name)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "It never came to that."
        time.sleep(0.005)


@contextlib.contextmanager
def command(*flags):
    """`lazulite serve` on a free port: its process and its URL, once it is ready."""
    arguments = [sys.executable, "-m", "lazulite", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving"), line + process.stderr.read()
            yield process, line.split()[-1]
        finally:
            process.kill()
