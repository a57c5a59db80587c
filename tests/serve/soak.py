"""Mixed requests from many clients, some of which leave: is each reply right, and memory flat?

    PYTHONPATH=tests python -m serve.soak [--requests 10000] [--clients 64]

A reply is right if it is what the same request got from the idle server. For plain completions,
that in turn must be what `generate` gives.
"""

import argparse
import contextlib
import json
import random
import socket
import struct
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from embedding import encoders
from generation import tiny
from serve import samples
from serve.calling import begin, call, command, events, metric, wait_until

import lazulite

_ROUNDS = 10
_MOST_GROWTH = 1.03  # of resident memory, over the second half of the run
_VARYING = {
    *("id", "call_id", "item_id", "created", "created_at"),
    *("cached_tokens", "cache_read_input_tokens", "input_tokens"),
}
_SCHEMA = samples.WEATHER | {"additionalProperties": False}


def write_models(folder):
    """The models and the adapters. At these sizes, bfloat16 gives the same bits in any batch."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    models = {"tiny": tiny.write_model(folder / "tiny", **sizes)}
    models["embedder"] = encoders.declare(encoders.write_model(folder / "embedder"))
    return models, {"poet": samples.write_adapter(folder / "poet", seed=1, dims=64)}


def cases_for(url, folder, count):
    """Requests, each with its path and with the answer that it gets alone."""
    rng, cases = random.Random(0), []
    loaded = lazulite.load(folder / "tiny", dtype="bfloat16")
    for index in range(count):
        path, body = _request(rng, index)
        status, answer = call(url, path, body)
        assert (status == 400) == ("unheard_of" in body), answer
        if path == "/v1/completions" and body["model"] == "tiny" and not body["stream"]:
            options = {"temp": body["temperature"], "seed": index, "max_tokens": body["max_tokens"]}
            expected = lazulite.generate(*loaded, body["prompt"], **options)
            assert answer["choices"][0]["text"] == expected
        cases.append((path, body, (status, _essence(answer))))
    return cases


def run(url, cases, requests, clients, seed=0):
    """How many requests were "right", were "left" by their client, or went wrong in each way."""

    def outcome(number):
        rng = random.Random(f"{seed} {number}")
        path, body, expected = rng.choice(cases)
        if rng.random() < 0.15:
            _leave(url, path, body, rng)
            return "left"
        status, answer = call(url, path, body)
        return "right" if (status, _essence(answer)) == expected else f"wrong {status} at {path}"

    with ThreadPoolExecutor(clients) as pool:
        return Counter(pool.map(outcome, range(requests)))


def _request(rng, index):
    words = " ".join(tiny.CORPUS).split()
    text = tiny.CORPUS[index % 3] * rng.randrange(4) + " ".join(
        rng.choices(words, k=rng.randint(1, 20))
    )
    messages, length = [{"role": "user", "content": text}], rng.randint(1, 40)
    common = {"model": rng.choice(["tiny", "tiny", "poet"]), "stream": rng.random() < 0.5}
    common |= {"temperature": rng.choice([0, 0.8]), "seed": index}
    chat = common | {"messages": messages, "max_tokens": length}
    form = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
    requests = [
        ("completions", common | {"prompt": text, "max_tokens": length}),
        ("chat/completions", chat | {"n": 3, "stop": "e", "presence_penalty": 1}),
        ("chat/completions", chat | {"model": "tiny", "logprobs": True, "top_logprobs": 2}),
        ("chat/completions", chat | {"response_format": form}),
        (
            "chat/completions",
            chat | {"tools": samples.TOOLS, "tool_choice": "required", "max_tokens": 90},
        ),
        ("chat/completions", chat | {"unheard_of": 1}),
        ("responses", common | {"input": text, "max_output_tokens": length}),
        ("messages", chat),
        ("embeddings", {"input": [text[:40], "the fox"]}),
    ]
    path, body = requests[index % len(requests)]
    return f"/v1/{path}", body


def _essence(answer):
    """An answer without what rightly differs each time. Choices may stream in any order."""
    if isinstance(answer, str):
        chunks = sorted(events(answer), key=lambda e: e.get("choices", [{}])[0].get("index", 0))
        answer = {"events": chunks}
    return json.loads(
        json.dumps(answer), object_hook=lambda o: {k: v for k, v in o.items() if k not in _VARYING}
    )


def _leave(url, path, body, rng):
    """Hang up, politely or with a reset: within the body, just after it, or within the response."""
    data, moment = json.dumps(body).encode(), rng.randrange(3)
    sent = data[: len(data) // 2] if moment == 0 else data
    with contextlib.closing(
        begin(url, path, sent, {"Content-Length": str(len(data))})
    ) as connection:
        if rng.random() < 0.5:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if moment == 2:
            with connection.getresponse() as response:
                response.read(rng.randint(1, 1000))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models, adapters = write_models(folder)
        flags = [f"--model={name}={path}" for name, path in models.items()]
        flags += [f"--adapter={name}={path}" for name, path in adapters.items()]
        with command(*flags, "--dtype=bfloat16", "--threads=1") as (process, url):
            cases, outcomes, resident = cases_for(url, folder, count=270), Counter(), []
            started = time.monotonic()
            for seed in range(_ROUNDS):
                outcomes += run(url, cases, options.requests // _ROUNDS, options.clients, seed)
                wait_until(lambda: not metric(url, "lazulite_requests_running"))
                resident.append(metric(url, "process_resident_memory_bytes") / 1e6)
                seconds = time.monotonic() - started
                cache = metric(url, "lazulite_cache_bytes") / 1e6
                memory = f"{resident[-1]:.1f} MB, of which {cache:.1f} of cache"
                print(f"{seconds:4.0f} s  {memory}  {dict(outcomes)}", flush=True)
            process.terminate()
            errors = process.stderr.readlines()[1:]
    print("".join(errors), end="")
    is_flat = resident[-1] <= _MOST_GROWTH * resident[_ROUNDS // 2 - 1]
    sys.exit(0 if outcomes.keys() <= {"right", "left"} and is_flat and not errors else 1)


if __name__ == "__main__":
    main()
