"""Chat templates. They come with the model's files, so they run in a sandbox."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser

from lazulite.text.messages import Message, spellings
from lazulite.text.sandbox import LimitError, Sandbox, joined, limited

_LONGEST_OPTION = 1000
_PROBE = "lazulite"


def render(templates: str | Mapping[str, str], variables: Mapping[str, Any]) -> str:
    """The output of a template, given the helpers that Hugging Face templates count on.

    Of named templates, the variable `chat_template` chooses one. Without it, `tools` choose
    "tool_use" if there is one, and "default" serves otherwise.
    """
    variables = {"tools": None, "documents": None, **variables}
    source = _chosen({"default": templates} if isinstance(templates, str) else templates, variables)
    try:
        return _rendered(source, variables)
    except LimitError as error:
        raise ValueError(f"The chat template {error}.") from None
    except _RefusalError as error:
        raise ValueError(f"The chat template refuses these messages: {error!s:.1000}") from None
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"The chat template is not valid at line {error.lineno}: {error.message}"
        ) from None
    except Exception as error:
        # A template is a program, and can fail in any way that Python can.
        raise ValueError(f"The chat template failed: {error!s:.1000}") from error


def _chosen(templates: Mapping[str, str], variables: Mapping[str, Any]) -> str:
    name = variables.get("chat_template")
    if name is None:
        with_tools = variables["tools"] is not None and "tool_use" in templates
        name = "tool_use" if with_tools else "default"
    if not isinstance(name, str) or name not in templates:
        raise ValueError(
            f"The model has no chat template named {name!r:.80}. "
            f"Set the variable chat_template to one of: {', '.join(templates):.200}."
        )
    return templates[name]


def _rendered(source: str, variables: Mapping[str, Any]) -> str:
    """The output for the first spelling of the messages that the template takes."""
    template, needs_parts, failures = _compile(source), _needs_parts(source), []
    for messages in spellings(variables.get("messages", ())):
        given = {**variables, "messages": _in_parts(messages) if needs_parts else messages}
        try:
            with limited(given):
                return template.render(given)
        except (TypeError, jinja2.UndefinedError, _RefusalError) as error:
            failures.append(error)
    raise failures[0]


@functools.lru_cache(maxsize=8)
def _needs_parts(source: str) -> bool:
    """Some multimodal models' templates read content only as a list, and drop a string."""

    def shows(messages: list[Message]) -> bool:
        given = {"messages": messages, "bos_token": "", "eos_token": ""}
        try:
            with limited(given):
                return _PROBE in _compile(source).render(given)
        # Whatever goes wrong is reported when the real messages are rendered.
        except Exception:
            return False

    plain: list[Message] = [{"role": "user", "content": _PROBE}]
    return "image" in source and not shows(plain) and shows(_in_parts(plain))


def _in_parts(messages: list[Message]) -> list[Message]:
    return [
        {**message, "content": [{"type": "text", "text": text}]}
        if isinstance(text := message.get("content"), str)
        else message
        for message in messages
    ]


class _RefusalError(Exception):
    pass


class _GenerationTag(Extension):
    """`{% generation %}` marks a reply for training tools, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: str) -> NoReturn:
    raise _RefusalError(reason)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    if not options:
        return json.dumps(value, ensure_ascii=False)
    indent = options.get("indent")
    if (indent if isinstance(indent, int) else len(indent or "")) > _LONGEST_OPTION:
        raise LimitError(f"indents by more than the limit of {_LONGEST_OPTION:,} characters")
    return joined(json.JSONEncoder(**{"ensure_ascii": False, **options}).iterencode(value))


def _now(pattern: str) -> str:
    if len(pattern) > _LONGEST_OPTION:
        raise LimitError(f"formats a date in more than the limit of {_LONGEST_OPTION:,} characters")
    return datetime.now().strftime(pattern)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = Sandbox(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
    )
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
    return sandbox.template(source)
