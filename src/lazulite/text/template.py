"""Chat templates. They come with the model's files, so they run in Jinja's sandbox."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


def render(source: str, variables: Mapping[str, Any]) -> str:
    """The output of a template, given the helpers that Hugging Face templates count on."""
    try:
        return _compile(source).render({"tools": None, "documents": None, **variables})
    except _RefusalError as error:
        raise ValueError(f"The chat template refuses these messages: {error}") from None
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"The chat template is not valid at line {error.lineno}: {error.message}"
        ) from None
    except Exception as error:
        # A template is a program, and can fail in any way that Python can.
        raise ValueError(f"The chat template failed: {error}") from error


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


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)
