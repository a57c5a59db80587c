"""The commands of `lazulite chat`, a full context, and a real terminal."""

import json
import os
import pty
import select
import signal
import subprocess
import sys

import pytest
from generation import tiny

import lazulite
from lazulite.text import Chat

SYSTEM = {"role": "system", "content": "Be brief."}


def said(file, role="user"):
    return [m["content"] for m in json.loads(file.read_text())["messages"] if m["role"] == role]


@pytest.fixture
def chat(run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *lines: run("chat", "--model", folder, "-m", 4, stdin="\n".join(lines))


def test_a_saved_conversation_goes_on_as_if_it_had_not_stopped(chat, tmp_path):
    whole = chat("/set system Be brief.", "Café?", "/save my chat.json", "Go", "/bye", "unread")
    assert said(tmp_path / "my chat.json") == ["Café?"]
    assert said(tmp_path / "my chat.json", "system") == ["Be brief."]
    first = said(tmp_path / "my chat.json", "assistant")[0]
    resumed = chat("/load 'my chat.json'", "Go", "/save my chat.json")
    assert first + "\n" + resumed.stdout_bytes.decode() == whole.stdout_bytes.decode()
    assert said(tmp_path / "my chat.json") == ["Café?", "Go"]


def test_saving_replaces_no_other_file_or_conversation(chat, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "notes.txt exists" in chat("Hi", "/save notes.txt").stderr
    assert "a.json exists" in chat("Hi", "/save a.json", "/clear", "Go", "/save a.json").stderr
    assert (tmp_path / "notes.txt").read_text() == "mine" and said(tmp_path / "a.json") == ["Hi"]


def test_settings_change_the_next_reply(chat, loaded):
    settings = "/set temperature 1.5", "/set seed 3", "/set max-tokens 6", "/set top_k 20"
    result = chat("Hi", "/clear", *settings, "Hi", "/set")
    prompt = [{"role": "user", "content": "Hi"}]
    before = lazulite.generate(*loaded, prompt, max_tokens=4)
    after = lazulite.generate(*loaded, prompt, max_tokens=6, temp=1.5, seed=3, top_k=20)
    assert result.stdout_bytes.decode() == f"{before}\n{after}\n"
    assert "temp 1.5" in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("/set temp -1", "temp cannot be set"),
        ("/set top-p", "top-p cannot be set"),
        ("/set max-tokens 0", "1 or more"),
        ("/set colour blue", "no setting colour"),
        ("/save", "Name a file"),
        ("/save empty.json", "nothing to save"),
        ("/load absent.json", "absent.json"),
    ],
)
def test_a_bad_command_says_why(chat, line, complaint):
    result = chat(line)
    assert result.exit_code == 1 and complaint in result.stderr


def test_a_full_context_drops_the_oldest_turns_and_loses_none(chat, loaded, tmp_path):
    questions = [f"Question {n} " + "word " * 5 for n in range(loaded[0].context_length // 20)]
    result = chat("/set system Be brief.", *questions, "/save all.json")
    assert result.exit_code == 0
    assert 0 < result.stderr.count("The context is full") < len(questions) / 3
    assert said(tmp_path / "all.json") == questions
    assert json.loads((tmp_path / "all.json").read_text())["messages"][0] == SYSTEM


def test_room_is_made_by_whole_turns_and_not_for_a_hopeless_one(loaded):
    context = loaded[0].context_length
    turn = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    conversation = Chat(*loaded, [SYSTEM, *turn * context], max_tokens=4)
    assert conversation.make_room("é " * context) == []
    dropped, kept = conversation.make_room("Go"), conversation.messages
    assert kept[:3] == [SYSTEM, *turn] and dropped + kept[1:] == turn * context
    assert context // 4 < next(conversation.stream("Go")).prompt_tokens <= context // 2


class Terminal:
    def __init__(self, *arguments, **environment):
        self.screen, theirs = pty.openpty()
        command = [sys.executable, "-m", "lazulite", *map(str, arguments)]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen(command, env=os.environ | environment, **streams)
        os.close(theirs)
        self.unread = b""

    def wait_for(self, text):
        while text not in self.unread:
            assert select.select([self.screen], [], [], 60)[0], self.unread
            self.unread += os.read(self.screen, 65536)
        self.unread = self.unread.partition(text)[2]

    def enter(self, keys):
        """At the next prompt, which begins by turning on bracketed paste."""
        self.wait_for(b"\x1b[?2004h")
        os.write(self.screen, keys)


def test_at_a_terminal(tmp_path):
    tiny.write_scripted_model(tmp_path / "model", [b"Hello", tiny.EOS])
    variables = {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path)}
    terminal = Terminal("chat", "--model", tmp_path / "model", **variables)
    try:
        terminal.enter(b"\x1b[200~one\rtwo\r/clear\x1b[201~\r")
        terminal.enter(b"never sent\x03")
        terminal.enter(b"\x03")
        terminal.wait_for(b"Ctrl-D or /bye leaves")
        terminal.enter(b"/sve\r")
        terminal.wait_for(b"There is no command /sve")
        terminal.enter(b"Hi\x01Oh \x05\x1b\r!\r")
        terminal.wait_for(b"Hello")
        terminal.enter(b"//bye\r")
        terminal.enter(f"/save {tmp_path}/chat.json\r".encode())
        terminal.enter(b"\x04")
        terminal.wait_for(b"\x1b[?2004l")
        assert terminal.process.wait(60) == 0
    finally:
        terminal.process.send_signal(signal.SIGKILL)
        os.close(terminal.screen)
    assert said(tmp_path / "chat.json") == ["one\ntwo\n/clear", "Oh Hi\n!", "/bye"]
    history = tmp_path / "lazulite/chat_history"
    assert "Oh Hi" in history.read_text() and history.stat().st_mode & 0o077 == 0
