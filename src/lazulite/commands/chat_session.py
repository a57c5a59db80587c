"""What `lazulite chat` does with a turn, and its commands."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import click

from lazulite.commands.prompting import Request
from lazulite.commands.replies import print_reply
from lazulite.commands.reporting import note
from lazulite.files.atomic import atomic_write
from lazulite.text import Chat, Tokenizer
from lazulite.text.messages import Message, is_instruction, read_messages, variables_of

FAREWELLS = ("/bye", "/exit", "/quit")

_HELP = """\
/clear           Start afresh
/set             Show the settings
/set NAME VALUE  Change one, as in /set temp 0.7 or /set system Answer briefly.
/save FILE       Write the conversation as JSON
/load FILE       Go on from one that was saved
/bye             Leave, as Ctrl-D does

Ctrl-C stops a reply or clears the line. Alt-Enter, or \\ at the end of a line, starts another line.
Up and Ctrl-R recall earlier turns. Begin with // to send a word that begins with /."""

# The flags that may change between turns.
_SETTINGS = (
    *("temp", "top_p", "top_k", "min_p", "max_tokens", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_OTHER_NAMES = {"temperature": "temp", "system_prompt": "system"}


class Session:
    """A conversation, with the turns that the model no longer reads and the files it belongs to."""

    def __init__(self, request: Request, chat: Chat, tokenizer: Tokenizer) -> None:
        self._request, self._chat, self._tokenizer = request, chat, tokenizer
        self._opening, self._opening_variables = list(chat.messages), chat.template_variables
        self._forgotten: list[Message] = []
        self._own_files: set[Path] = set()
        self.commands: dict[str, Callable[[str], None]] = {
            **dict.fromkeys(("/help", "/?"), lambda _: note(_HELP)),
            **dict.fromkeys(("/clear", "/reset"), self._clear),
            "/set": self._set,
            "/save": self._save,
            "/load": self._load,
        }

    def take(self, turn: str, *, is_typed: bool) -> None:
        """Carry out a command, or print the reply to anything else."""
        word, _, argument = turn.strip().partition(" ")
        # "/clear the table" is a turn, and so is a paste that only begins like a command.
        names_a_file = word in ("/save", "/load") and "\n" not in argument
        if word in self.commands and (not argument or names_a_file or word == "/set"):
            self.commands[word](argument.strip())
        elif is_typed and re.fullmatch(r"/[a-z]+", turn.strip()):
            raise ValueError(f"There is no command {word}. /help lists them.")
        elif word:
            self._say(turn.strip()[1:] if is_typed and re.fullmatch(r"//[a-z]+", word) else turn)

    def _say(self, text: str) -> None:
        if dropped := self._chat.make_room(text):
            self._forgotten += dropped
            note(
                f"The context is full, so the model no longer reads the first "
                f"{len(self._forgotten)} messages. /save still writes them."
            )
        self._request.note_ending(print_reply(self._chat.stream(text), self._tokenizer))

    def _clear(self, _: str) -> None:
        self._chat.messages, self._forgotten = list(self._opening), []
        self._chat.template_variables = self._opening_variables
        # The next conversation must not replace this one.
        self._own_files.clear()

    def _set(self, argument: str) -> None:
        if not argument:
            return self._show_settings()
        spelt, _, text = argument.removeprefix("parameter ").partition(" ")
        name = spelt.lstrip("-").replace("-", "_").lower()
        name, text = _OTHER_NAMES.get(name, name), text.strip()
        if name == "system":
            return self._set_system(text)
        if name not in _SETTINGS:
            known = ", ".join(setting.replace("_", "-") for setting in (*_SETTINGS, "system"))
            raise ValueError(f"There is no setting {spelt}. These can be set: {known}.")
        setattr(self._request, name, None if text == "default" else _value_of(name, text))
        self._chat.options = self._request.options

    def _show_settings(self) -> None:
        for name in _SETTINGS:
            value = getattr(self._request, name)
            value = (
                getattr(self._tokenizer.default_sampling, name, None) if value is None else value
            )
            note(f"{name.replace('_', '-'):<20}{'default' if value is None else value}")
        for message in filter(is_instruction, self._chat.messages):
            note(f"{'system':<20}{message['content']}")

    def _set_system(self, text: str) -> None:
        if self._request.ignore_chat_template:
            raise ValueError("A system prompt needs the chat template, which is being ignored.")

        def changed(messages: list[Message]) -> list[Message]:
            turns = [message for message in messages if not is_instruction(message)]
            return [{"role": "system", "content": text}, *turns] if text else turns

        self._chat.messages, self._opening = changed(self._chat.messages), changed(self._opening)

    def _save(self, argument: str) -> None:
        path, kept = _path(argument, "/save"), self._chat.messages
        if path.exists() and path not in self._own_files:
            raise FileExistsError(
                f"{path} exists, and is not this conversation's. Choose another name."
            )
        start = next(
            (i for i, message in enumerate(kept) if not is_instruction(message)), len(kept)
        )
        messages = [*kept[:start], *self._forgotten, *kept[start:]]
        if not messages:
            raise ValueError("There is nothing to save yet.")
        saved: dict[str, object] = {"messages": messages}
        if self._chat.template_variables and not self._request.ignore_chat_template:
            saved["chat_template_kwargs"] = self._chat.template_variables
        with atomic_write(path) as file:
            file.write(json.dumps(saved, ensure_ascii=False, indent=2).encode() + b"\n")
        self._own_files.add(path)
        note(f"Saved {len(messages)} messages in {path}.")

    def _load(self, argument: str) -> None:
        path = _path(argument, "/load")
        messages = read_messages(path)
        self._chat.messages, self._forgotten, self._own_files = list(messages), [], {path}
        self._chat.template_variables = self._opening_variables | variables_of(messages)
        note(f"Loaded {len(messages)} messages.")


def _value_of(name: str, text: str) -> object:
    """What the flag of that name would make of `text`."""
    context = click.get_current_context()
    flag = next(parameter for parameter in context.command.params if parameter.name == name)
    try:
        value = flag.type.convert(text, flag, context)
    except click.BadParameter as error:
        raise ValueError(f"{flag.opts[0].lstrip('-')} cannot be set: {error.message}") from None
    if name == "max_tokens" and value < 1 and value != -1:
        raise ValueError(f"max-tokens must be 1 or more, or -1 for no limit, not {value}.")
    return value


def _path(argument: str, command: str) -> Path:
    if not argument:
        raise ValueError(f"Name a file, as in {command} chat.json.")
    return Path(argument.strip("'\"")).expanduser().absolute()
