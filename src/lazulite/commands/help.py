"""Help that is quick to scan, and hints for the commands that newcomers guess."""

from collections.abc import Mapping
from typing import Any

import click


class Command(click.Command):
    """Lists its flags under `sections`, which maps the flag that opens a section to its title."""

    def __init__(self, *args: Any, sections: Mapping[str, str] | None = None, **kwargs: Any):
        super().__init__(*args, **kwargs)
        self.sections = sections or {}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        title = "Options"
        rows: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                title = self.sections.get(option.opts[0], title)
                rows.setdefault(title, []).append((record[0], _explanation(option, ctx)))
        for title, section in rows.items():
            with formatter.section(title):
                formatter.write_dl(section)


def _explanation(option: click.Option, ctx: click.Context) -> str:
    """Click's, without the ranges: most only say what an integer holds, and an error tells them."""
    if option.required:
        return f"{option.help}  [required]"
    default = option.show_default
    if not isinstance(default, str):
        default = option.get_help_extra(ctx).get("default")
    return f"{option.help}  [default: {default}]" if default else str(option.help)


class Group(click.Group):
    """Answers a command that is among `guesses` with the one that does the job.

    `aliases` are other names under which commands run.
    """

    def __init__(
        self,
        *args: Any,
        guesses: Mapping[str, str] | None = None,
        aliases: Mapping[str, str] | None = None,
        **kwargs: Any,
    ):
        super().__init__(*args, **kwargs)
        self.guesses, self.aliases = guesses or {}, aliases or {}

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, self.aliases.get(cmd_name, cmd_name))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in self.guesses and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Try:\n  {self.guesses[args[0]]}")
        if args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"Put one of {', '.join(self.list_commands(ctx))} before {args[0]}.")
        return super().resolve_command(ctx, args)
