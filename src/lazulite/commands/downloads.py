"""`lazulite pull`, `list` and `remove`."""

from dataclasses import asdict

import click

from lazulite.commands.flags import debug_option, json_option
from lazulite.commands.help import Command
from lazulite.commands.reporting import note, print_json


@click.command(
    cls=Command,
    epilog="""\b
Examples:
  lazulite pull HuggingFaceTB/SmolLM2-135M-Instruct
  lazulite pull owner/model@revision/subfolder:Q4_K_M
""",
)
@click.argument("model")
@json_option
@debug_option
def pull(model: str, as_json: bool) -> None:
    """Download a model or an adapter, or update it.

    Other commands download what they lack, but never look for a newer revision.
    """
    from lazulite.formats import downloads, gguf

    path = downloads.pull_model(model)
    files = path.rglob("*") if path.is_dir() else map(path.with_name, gguf.split_names(path.name))
    size = sum(file.stat().st_size for file in files if file.is_file())
    if as_json:
        print_json({"models": [{"name": model, "bytes": size, "path": str(path)}]})
    else:
        click.echo(path)


@click.command("list", cls=Command, epilog="\b\nExample:\n  lazulite list\n")
@json_option
@debug_option
def list_downloads(as_json: bool) -> None:
    """List the models that have been downloaded."""
    from lazulite.files.errors import format_size
    from lazulite.formats import downloads

    models = downloads.list_models()
    if as_json:
        return print_json({"models": [asdict(model) for model in models]})
    if not models:
        note("No model has been downloaded. `lazulite pull` downloads one.")
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        revisions = [f"@{revision}" for revision in model.revisions if revision != "main"]
        details = " ".join([*revisions, *model.gguf_files])
        click.echo(f"{model.name:<{width}}  {format_size(model.bytes):>10}  {details}".rstrip())


@click.command(
    cls=Command,
    epilog="""\b
Example:
  lazulite remove HuggingFaceTB/SmolLM2-135M-Instruct
""",
)
@click.argument("model")
@json_option
@debug_option
def remove(model: str, as_json: bool) -> None:
    """Delete a downloaded model from the cache.

    With a revision, a subfolder or a quantization in its name, only that is deleted. Your own
    folders and files never are.
    """
    from lazulite.files.errors import format_size
    from lazulite.formats import downloads

    freed = downloads.remove_model(model)
    if as_json:
        print_json({"models": [{"name": model, "bytes": freed}]})
    else:
        note(f"Removed {model}, which freed {format_size(freed)}.")
