"""`lazulite convert`."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import click

from lazulite.commands.flags import (
    compute_options,
    dtype_option,
    json_option,
    max_damage_option,
    model_code_option,
    tokenizer_option,
    use_hardware,
)
from lazulite.commands.help import Command
from lazulite.commands.progress import progress_bar
from lazulite.commands.reporting import note, peak_memory_mb, print_json

_PRESETS = (
    *("q4", "q8", "q2_k", "q3_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_1"),
    *("q4_k", "q4_k_s", "q4_k_m", "q5_0", "q5_1", "q5_k", "q5_k_s", "q5_k_m", "q6_k", "q8_0"),
)


@click.command(
    cls=Command,
    epilog="""\b
Examples:
  lazulite convert HuggingFaceTB/SmolLM2-135M-Instruct smollm-q4 --quantize q4
  lazulite convert ./my-model/original model.gguf --quantize q4_k_m --calibrate text.txt
  lazulite convert model.gguf ./dense --dequantize --dtype bfloat16
  lazulite convert ./adapter adapter.gguf
""",
)
@click.argument("paths", nargs=-1, metavar="MODEL DEST")
@dtype_option("The type of the weights that are not quantized, and of the scales.")
@click.option(
    "--quantize",
    type=click.Choice(_PRESETS, case_sensitive=False),
    metavar="PRESET",
    is_flag=False,
    flag_value="q4",
    show_default="as stored",
    help="q4 or q8. For GGUF, where q4 is Q4_K_M, also Q2_K, Q3_K_S/M/L, Q4_K_S/M, Q5_K_S/M, "
    "Q6_K, IQ4_NL, IQ4_XS, Q4_0/1, Q5_0/1 or Q8_0.",
)
@click.option("-q", "short_quantize", is_flag=True, help="Short for --quantize q4.")
@click.option(
    "--q-bits",
    type=click.Choice([2, 3, 4, 5, 6, 8]),
    show_default="the preset's",
    help="Bits for each weight.",
)
@click.option(
    "--q-group-size",
    type=click.Choice([32, 64, 128]),
    show_default="the preset's",
    help="Weights that share a scale and a bias.",
)
@click.option(
    "--bits-per-weight",
    type=click.FloatRange(0, min_open=True),
    metavar="X",
    help="In place of a preset, take at most X bits a weight, and spend them where they matter.",
)
@click.option(
    "--calibrate",
    metavar="TEXT_FILE",
    help="Quantize so as to change the model's output on this text the least. Takes minutes.",
)
@click.option("--imatrix", metavar="FILE", help="Round by an importance matrix of llama.cpp's.")
@click.option("--dequantize", "-d", is_flag=True, help="Expand quantized matrices.")
@click.option("--adapter-path", metavar="PATH", help="A LoRA adapter to fuse into the weights.")
@max_damage_option("Past it, the model is calibrated, or q4 gets more bits, or nothing is written.")
@click.option(
    "--base",
    metavar="MODEL",
    show_default="the one that it names",
    help="To write an adapter by itself as GGUF, the model that it goes with.",
)
@model_code_option
@tokenizer_option
@click.option("--force", "-f", is_flag=True, help="Replace a model at DEST.")
@click.option("--hf-path", "--model", "hf_path", metavar="MODEL", help="MODEL, as in mlx-lm.")
@click.option("--mlx-path", metavar="DEST", help="DEST, as in mlx-lm.")
@compute_options
@json_option
def convert(
    paths: tuple[str, ...],
    hf_path: str | None,
    mlx_path: str | None,
    short_quantize: bool,
    threads: int | None,
    device: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Write a model in another format, or quantize it.

    MODEL is a Hugging Face name (repo:Q4_K_M picks a GGUF file), a folder or a file. DEST is a
    folder, or ends in .gguf or .npz. It appears whole or not at all.
    """
    given = [path for path in (hf_path, *paths, mlx_path) if path is not None]
    if len(given) != 2:
        raise click.UsageError("Give a MODEL to read and a DEST to write.")
    if short_quantize:
        options["quantize"] = options["quantize"] or "q4"
    quantizing = ("quantize", "q_bits", "q_group_size", "bits_per_weight", "calibrate", "imatrix")
    if options["dequantize"] and any(options[name] is not None for name in quantizing):
        raise click.UsageError("--dequantize cannot go with the flags that quantize.")
    if given[1].lower().endswith(".gguf") and (
        options["q_bits"] not in (None, 4, 8) or options["q_group_size"] not in (None, 32)
    ):
        raise click.UsageError("A GGUF file takes only --q-bits 4 or 8, and --q-group-size 32.")

    from lazulite import convert as library
    from lazulite.files.errors import format_size

    use_hardware(threads, device)
    with _exiting_on_termination(), progress_bar("Converting") as progress:
        result = library.convert(given[0], given[1], progress=progress, **options)
    if as_json:
        fields = {name: value for name, value in vars(result).items() if value is not None}
        print_json(
            {**fields, "path": str(result.path), "peak_memory_mb": round(peak_memory_mb(), 1)}
        )
    else:
        note(
            f"Wrote {result.path}: {format_size(result.bytes)}, "
            f"{result.bits_per_weight:.2f} bits a weight. Peak memory: {peak_memory_mb():.0f} MB."
        )


@contextlib.contextmanager
def _exiting_on_termination() -> Iterator[None]:
    """Has SIGTERM unwind the stack, so that gigabytes of unfinished output are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    former = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, former)
