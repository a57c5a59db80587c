"""Write docs/api.md from the signatures and docstrings. Run it after changing either."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from inspect import Signature
from pathlib import Path
from types import ModuleType

import public

PAGE = Path(__file__).parents[1] / "docs/api.md"
HEADER = """\
# API reference

These names keep working from release to release. Any other is internal, and may move or change.
`tools/write_reference.py` writes this page from the docstrings. Types are left out: they are in the
source, where editors and type checkers find them.
"""


def page_text() -> str:
    # All that is in these is also in the package above them.
    repeats = ("lazulite.nn.layers", "lazulite.optimizers.")
    modules = [each for each in public.modules() if not each.__name__.startswith(repeats)]
    contents = ["| Module | Purpose |", "|---|---|"]
    for module in modules:
        anchor = module.__name__.replace(".", "")
        purpose = " ".join(public.docstring(module).split("\n\n")[0].split())
        contents.append(f"| [`{module.__name__}`](#{anchor}) | {purpose} |")
    described: dict[int, str] = {}
    blocks = [block for module in modules for block in _module(module, described)]
    return "\n\n".join([HEADER.rstrip(), "\n".join(contents), *filter(None, blocks)]) + "\n"


def _module(module: ModuleType, described: dict[int, str]) -> Iterator[str]:
    yield f"## {module.__name__}"
    yield _markdown(public.docstring(module))
    offered = public.names(module)
    classes = {name: value for name, value in offered.items() if inspect.isclass(value)}
    functions = {name: value for name, value in offered.items() if public.is_function(value)}
    if values := [f"`{name}`" for name in offered if name not in classes | functions]:
        yield textwrap.fill(f"Values and types: {', '.join(values)}.", 100)
    for name, value in (functions | classes).items():
        # An alias, such as `acos`, may come before the name that its function was given.
        own = value.__name__
        chief = own if offered.get(own) is value else name
        first = described.setdefault(id(value), f"{module.__name__}.{chief}")
        if first != f"{module.__name__}.{name}":
            yield f"**`{name}`** is `{first.removeprefix(f'{module.__name__}.')}`."
        elif name in classes:
            yield from _class(name, value)
        else:
            yield _entry(name, public.signature(value), public.docstring(value))


def _class(name: str, cls: type) -> Iterator[str]:
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("lazulite")]
    parent = next((base.__name__ for base in bases if not base.__name__.startswith("_")), None)
    entry = _entry(f"class {name}", public.signature(cls), public.docstring(cls), parent)
    yield entry
    members = public.members(cls)
    lines = []
    fields = [f"`{member}`" for member, value in members.items() if value is None]
    if fields := [each for each in fields if f"- {each}:" not in entry and "__" not in each]:
        lines.append(textwrap.fill(f"- Fields: {', '.join(fields)}.", 100, subsequent_indent="  "))
    for member, value in members.items():
        text = "" if value is None else _markdown(public.docstring(value))
        # An override without a docstring does what the parent's says.
        is_override = any(member in vars(base) for base in bases if base.__name__ == parent)
        if value is not None and (text or not is_override):
            heading = f"- `{member}{public.member_signature(cls, member) or ''}`"
            lines.append(f"{heading}: {textwrap.indent(text, '  ').lstrip()}" if text else heading)
    yield "\n".join(lines)


def _entry(name: str, signature: Signature | None, text: str, parent: str | None = None) -> str:
    heading = f"**`{name}{'' if signature is None else signature}`**"
    heading += f", from `{parent}`" if parent else ""
    return f"{heading}\\\n{_markdown(text)}" if text else heading


def _markdown(text: str) -> str:
    """A docstring, with sections such as "Args:" as lists."""

    def as_list(section: re.Match[str]) -> str:
        items = re.split(r"\n(?=\S)", textwrap.dedent(section[2]).strip())
        bullets = [re.sub(r"^([*\w, ]+):", r"- `\1`:", " ".join(item.split())) for item in items]
        filled = [textwrap.fill(bullet, 100, subsequent_indent="  ") for bullet in bullets]
        return f"{section[1]}:\n\n" + "\n".join(filled) + "\n"

    listed = re.sub(r"^(Args|Attributes|Raises):\n((?:    .*\n?)+)", as_list, text, flags=re.M)
    # Blocks marked as Python are run by the tests, and these are fragments.
    return listed.replace("```python", "```py").rstrip()


if __name__ == "__main__":
    PAGE.write_text(page_text(), "utf-8")
