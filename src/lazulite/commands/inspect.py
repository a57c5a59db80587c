"""`lazulite inspect`."""

from collections import Counter
from dataclasses import asdict

import click

from lazulite.commands.flags import debug_option, json_option
from lazulite.commands.help import Command
from lazulite.commands.reporting import print_json

_LABELS = {
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "intermediate_size": "feed-forward width",
    "num_attention_heads": "heads",
    "num_key_value_heads": "key and value heads",
    "vocab_size": "vocabulary",
    "max_position_embeddings": "context",
}


@click.command(
    cls=Command,
    epilog="""\b
Example:
  lazulite inspect HuggingFaceTB/SmolLM2-135M-Instruct
""",
)
@click.argument("model")
@json_option
@debug_option
def inspect(model: str, as_json: bool) -> None:
    """List a model's tensors, and sum them up.

    MODEL is a Hugging Face name, a folder or a file. No weights are read.
    """
    from lazulite import convert
    from lazulite.files.errors import format_size

    summary = convert.inspect(model)
    if as_json:
        print_json(asdict(summary) | {"path": str(summary.path)})
        return

    width = max((len(tensor.name) for tensor in summary.tensors), default=0)
    for tensor in summary.tensors:
        shape = " x ".join(map(str, tensor.shape))
        # A name comes from the file, and must not steer the terminal.
        name = repr(tensor.name)[1:-1]
        click.echo(
            f"{name:<{width}}  {shape:>15}  {tensor.type:<8}  {format_size(tensor.bytes):>11}"
        )
    types = Counter(tensor.type for tensor in summary.tensors).most_common()
    rows = {
        "architecture": summary.architecture or "unknown",
        "parameters": f"{summary.parameters:,}",
        "size": f"{format_size(summary.bytes)}, {summary.bits_per_weight:.2f} bits a weight",
        "tensors": ", ".join(f"{count} {name}" for name, count in types),
        **{
            label: f"{summary.settings[name]:,}"
            for name, label in _LABELS.items()
            if name in summary.settings
        },
        "tokenizer": "yes" if summary.has_tokenizer else "no",
        "chat template": "yes" if summary.has_chat_template else "no",
    }
    click.echo()
    for label, value in rows.items():
        click.echo(f"{label:<21}{value}")
