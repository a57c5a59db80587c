import json
import os
import pty
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from generation import tiny

import lazulite
import lazulite.core as mx
from lazulite.cli import main
from lazulite.core.runtime import devices

COMMAND = [sys.executable, "-m", "lazulite"]
USER = {"role": "user", "content": "Café?\nYes"}
SYSTEM = {"role": "system", "content": "Be brief."}
ENDLESS = ["--ignore-eos", "--max-tokens", "-1"]


@pytest.fixture
def generate(run, folder):
    def invoke(*arguments, stdin=None):
        result = run("generate", "--model", folder, "-m", 10, "--json", *arguments, stdin=stdin)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return invoke


@pytest.fixture
def greeter(tmp_path):
    folder = tmp_path / "greeter"
    tiny.write_scripted_model(
        folder, [b"Hello", " €".encode(), tiny.EOS], max_position_embeddings=10**6
    )
    return folder


def expected_tokens(loaded, prompt, **options):
    return [p.token for p in lazulite.stream_generate(*loaded, prompt, max_tokens=10, **options)]


def test_activation_bits_last_as_long_as_the_command(generate, monkeypatch):
    original, chosen = mx.set_quantized_activation_bits, []
    monkeypatch.setattr(
        mx, "set_quantized_activation_bits", lambda bits: chosen.append(bits) or original(bits)
    )
    generate("-p", "Hi")
    generate("-p", "Hi", "--activation-bits", 16)
    assert chosen == [16, None]
    assert original(None) is None


def test_kv_bits_reach_the_engine(generate, monkeypatch):
    seen, attend = set(), mx.fast.paged_attention
    monkeypatch.setattr(
        mx.fast, "paged_attention", lambda *a, **k: seen.add(a[1].dtype) or attend(*a, **k)
    )
    generate("-p", "Hi", "--kv-bits", 8)
    assert seen == {mx.uint8}


def test_text_goes_to_stdout_and_figures_to_stderr(run, greeter):
    result = run("generate", "--model", greeter, "--prompt", "Hi")
    assert (result.exit_code, result.stdout) == (0, "Hello €\n")
    assert "Reply: 3 tokens" in result.stderr
    assert (
        "Stopped at --max-tokens 1" in run("generate", "--model", greeter, "-p", "", "-m", 1).stderr
    )


def test_json_has_the_documented_fields(generate, loaded):
    report = generate("-p", USER["content"])
    assert all(report.pop(name) > 0 for name in ("prompt_tps", "generation_tps", "peak_memory_mb"))
    assert report == {
        "text": lazulite.generate(*loaded, [USER], max_tokens=10),
        "tokens": expected_tokens(loaded, [USER]),
        "prompt_tokens": len(loaded[1].apply_chat_template([USER])),
        "finish_reason": "length",
        "accepted_tokens": 0,
    }


def test_each_sampling_flag_reaches_the_library(generate, loaded):
    base = {"temp": 1.5, "seed": 3}
    changes = [{}, {"seed": 4}, {"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.2}]
    runs = []
    for change in [*changes, {"repetition_penalty": 50.0}]:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in (base | change).items()]
        runs.append(generate("-p", "Hi", "--ignore-chat-template", *flags)["tokens"])
        assert runs[-1] == expected_tokens(loaded, "Hi", **base | change)
    assert runs.count(runs[0]) == 1


def test_flags_that_shape_the_prompt(generate, loaded, folder, tmp_path):
    asked = generate("-p", USER["content"], "--system-prompt", SYSTEM["content"])
    assert asked["tokens"] == expected_tokens(loaded, [SYSTEM, USER])
    other = tiny.write_tokenizer(tmp_path / "other", chat_template="{{ word }}")
    flags = ["--tokenizer", other, "--chat-template-config", '{"word": "<s>Hi"}']
    assert generate("-p", "unused", *flags)["tokens"] == expected_tokens(loaded, "Hi")
    tiny.write_tokenizer(folder, chat_template=None)
    assert generate("-p", "Hi")["tokens"] == expected_tokens(loaded, "Hi")


def test_flags_that_end_the_reply(run, greeter):
    flags = ["generate", "--model", greeter, "-p", "Hi"]
    assert run(*flags, "--stop", "x", "--stop", "o €").stdout == "Hell\n"
    assert run(*flags, "--ignore-eos", "-m", 4).stdout == "Hello €Hello\n"


def test_threads_can_be_set(run):
    former = mx.get_num_threads()
    try:
        assert json.loads(run("doctor", "--json", "--threads", 3).stdout)["threads"] == 3
    finally:
        mx.set_num_threads(former)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_stdin_and_files_are_read_however_they_were_saved(encoding, generate, loaded, tmp_path):
    expected = expected_tokens(loaded, [USER])
    assert generate("-p", "-", stdin="Café?\r\nYes\r\n".encode(encoding))["tokens"] == expected
    file = tmp_path / "messages.json"
    file.write_bytes(json.dumps([USER], ensure_ascii=False).encode(encoding))
    assert generate("--messages", file)["tokens"] == expected


def test_every_layout_of_messages_is_read(generate, loaded):
    parts = [{"type": "text", "text": text} for text in ("Café?", "\nYes")]
    for text in (
        json.dumps([SYSTEM, USER]),
        json.dumps({"model": "any", "messages": [SYSTEM, USER]}, indent=2),
        f"{json.dumps(SYSTEM)}\n\n{json.dumps(USER)}\n",
        json.dumps([SYSTEM, {"role": "User", "content": parts}]),
    ):
        got = generate("--messages", "-", stdin=text)["tokens"]
        assert got == expected_tokens(loaded, [SYSTEM, USER])


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["--messages", "absent.json"], None, "absent.json: No such file"),
        (["--messages", "-"], "", "stdin is empty"),
        (["--messages", "-"], "[]", "holds no messages"),
        (["--messages", "-"], '[\n{"role": }]', "line 2, column 10"),
        (["--messages", "-"], '[{"role": "us', "cut short"),
        (["--messages", "-"], "```json\n[]\n```", "Markdown fence"),
        (["--messages", "-"], "// mine\n[]", "remove the comment"),
        (["--messages", "-"], "[{},\n]", "comma"),
        (["--messages", "-"], "[{'role': 'user'}]", "straight double quotes"),
        (["--messages", "-"], "[" * 100_000, "nested too deeply"),
        (["--messages", "-"], '["Hi"]', 'Message 1 of stdin has no "role"'),
        (["--messages", "-"], '[{"role": "human", "content": "Hi"}]', "role 'human'"),
        (["--messages", "-"], '[{"role": "user", "content": 5}]', "needs text"),
        (["--messages", "-"], '{"messages": []}\n{"messages": []}', "2 conversations"),
        (["-p", "-"], "\n", "stdin, which is empty"),
        (
            ["-p", "x" * 3000, "--ignore-chat-template"],
            None,
            "3001 tokens, but the model's context holds 2048",
        ),
        (["-p", "Hi", "--tokenizer", "/absent"], None, "/absent does not exist"),
    ],
    ids=range(17),
)
def test_a_failure_is_one_line_and_exit_code_1(arguments, stdin, message, run, folder):
    result = run("generate", "--model", folder, "--json", *arguments, stdin=stdin)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--temp -1",
        "--temp nan",
        "--top-p 1.1",
        "--top-k -1",
        "--min-p 2",
        "--repetition-penalty 0",
        "--max-tokens 0",
        "--seed -1",
        "--stop=",
        "--threads 0",
        "--dtype int8",
        "--device tpu",
        "--chat-template-config [1]",
        "--chat-template-config {",
        "--messages also.json",
        "--system-prompt x --ignore-chat-template",
        "--no-such-flag",
    ],
)
def test_wrong_usage_names_the_flag_before_anything_is_loaded(flags, run):
    result = run("generate", "--model", "/absent", "-p", "Hi", *flags.split())
    assert result.exit_code == 2
    assert flags.split()[0].rstrip("=") in result.stderr


def test_an_absent_gpu_is_an_error(run, folder, monkeypatch):
    monkeypatch.setattr(devices, "missing_gpu_reason", lambda: "it is absent")
    result = run("generate", "--model", folder, "-p", "Hi", "--device", "gpu")
    assert (result.exit_code, "--device gpu is not available" in result.stderr) == (1, True)


def test_a_traceback_needs_debug(run):
    flags = ["generate", "--model", "/absent", "-p", "Hi"]
    assert "Traceback" not in run(*flags).stderr
    assert "Traceback" in run(*flags, "--debug").stderr
    assert "Traceback" in run("--debug", *flags).stderr


def test_chat_remembers_until_it_is_reset(run, loaded, folder):
    def reply(*messages):
        return lazulite.generate(*loaded, [SYSTEM, *messages], max_tokens=5)

    first = reply(USER)
    second = reply(USER, {"role": "assistant", "content": first}, {"role": "user", "content": "Go"})
    lines = "Café?\\\r\nYes\r\n\r\nGo\r\n/reset\r\nCafé?\\\r\nYes\r\n/exit\r\nunread"
    flags = ["--model", folder, "-m", 5, "--system-prompt", SYSTEM["content"]]
    for encoding in ("utf-8-sig", "utf-16"):
        result = run("chat", *flags, stdin=lines.encode(encoding))
        assert result.exit_code == 0
        assert result.stdout_bytes.decode() == f"{first}\n{second}\n{first}\n"


def test_chat_without_a_template(run, loaded, folder):
    tiny.write_tokenizer(folder, chat_template=None)
    assert "has no chat template" in run("chat", "--model", folder, stdin="Hi").stderr
    result = run("chat", "--model", folder, "-m", 5, "--ignore-chat-template", stdin="Hi")
    assert result.stdout_bytes.decode() == lazulite.generate(*loaded, "Hi", max_tokens=5) + "\n"


def test_doctor_passes_and_notices_a_wrong_kernel(run, monkeypatch, instruction_set):
    result = run("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, set(report["checks"].values())) == (0, {"ok"})
    assert (report["instruction_set"], report["devices"][0]) == (instruction_set, "cpu")

    monkeypatch.setattr(mx.fast, "rope", lambda x, *_, **__: x)
    result = run("doctor")
    assert (result.exit_code, "checks failed: rope." in result.stderr) == (1, True)


def test_help_and_version(run):
    for command in ([], *([name] for name in main.commands)):
        assert "Example" in run(*command, "--help").stdout
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run("--version").stdout == f"lazulite {project['version']}\n"


def start(*arguments, **options):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell's background jobs, and so some test runs, start with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def test_ctrl_c_exits_with_130(greeter):
    with start("generate", "--model", greeter, "-p", "Hi", *ENDLESS) as process:
        assert process.stdout.read(5) == b"Hello"
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert (process.returncode, errors.strip()) == (130, b"")


def test_a_closed_pipe_ends_quietly(greeter):
    with start("generate", "--model", greeter, "-p", "Hi", *ENDLESS) as process:
        assert process.stdout.read(5) == b"Hello"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_at_a_terminal_ctrl_c_stops_only_the_reply(greeter):
    keyboard, terminal = pty.openpty()
    with start("chat", "--model", greeter, "--no-history", *ENDLESS, stdin=terminal) as process:
        os.write(keyboard, b"Hi\n")
        assert process.stdout.read(5) == b"Hello"
        process.send_signal(signal.SIGINT)
        os.write(keyboard, b"/exit\n")
        _, errors = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, errors.count(b"> ")) == (0, 2)


def test_an_ascii_terminal_is_no_error(greeter):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with start(
        "generate",
        "--model",
        greeter,
        "-p",
        b"caf\xe9".decode(errors="surrogateescape"),
        env=environment,
    ) as process:
        assert process.communicate()[0] == b"Hello ?\n"
