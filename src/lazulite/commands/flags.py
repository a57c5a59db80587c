"""The flags that several commands have, and the kinds of value that they take."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import click

Decorator: TypeAlias = Callable[[Any], Any]

COUNT = click.IntRange(1, 2**31 - 1)
SEED = click.IntRange(0, 2**64 - 1)


def options(*decorators: Decorator) -> Decorator:
    """Several options as one decorator, listed in the help in this order."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class Number(click.FloatRange):
    """A finite number within bounds."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


POSITIVE = Number(min=0, min_open=True)
FRACTION = Number(0, 1, max_open=True)


def setting(flags: str, kind: click.ParamType[Any], default: str, meaning: str) -> Decorator:
    """A number or a choice, named after the first of `flags`, whose `default` is the library's."""
    name = flags.split()[0][2:].replace("-", "_")
    metavar = None if isinstance(kind, click.Choice) else "N"
    return click.option(
        *flags.split(), name, type=kind, metavar=metavar, show_default=default, help=meaning
    )


def dtype_option(meaning: str) -> Decorator:
    """`--dtype`, with what it applies to in this command."""
    return setting(
        "--dtype", click.Choice(["float32", "float16", "bfloat16"]), "as stored", meaning
    )


def max_damage_option(remedy: str) -> Decorator:
    """`--max-damage`, with what this command does past it."""
    meaning = "The share of an adapter's or a fine-tune's effect that quantizing may lose."
    return setting("--max-damage", Number(0, 1), "0.005", f"{meaning} {remedy}")


def quantize_option(meaning: str) -> Decorator:
    """`--quantize`, for a model that is being loaded."""
    return setting("--quantize", click.Choice(["q4", "q8"]), "as stored", meaning)


def _note_debug(ctx: click.Context, _: click.Parameter, given: bool) -> None:
    if given:
        ctx.meta["debug"] = True


def _start_profile(ctx: click.Context, _: click.Parameter, given: bool) -> None:
    if not given:
        return
    import lazulite.core as mx

    def report() -> None:
        if profile.costs:
            click.echo(profile.table(), err=True)

    # These unwind in reverse, so the profile has ended by the time of the report.
    ctx.find_root().call_on_close(report)
    profile = ctx.find_root().with_resource(mx.profile())


def _choose_activation_bits(ctx: click.Context, parameter: click.Parameter, bits: int) -> None:
    if ctx.get_parameter_source(str(parameter.name)) is click.core.ParameterSource.DEFAULT:
        return
    import lazulite.core as mx

    former = mx.set_quantized_activation_bits(bits)
    ctx.find_root().call_on_close(lambda: mx.set_quantized_activation_bits(former))


activation_bits_option = click.option(
    "--activation-bits",
    type=click.Choice([8, 16]),
    default=8,
    expose_value=False,
    callback=_choose_activation_bits,
    help="What activations are rounded to, before they are multiplied by quantized weights.",
)
kv_bits_option = setting(
    "--kv-bits",
    click.Choice([8, 16, 32]),
    "16 with quantized weights, or else the dtype's",
    "The most bits for each number of the KV cache. 8 suits long contexts.",
)
speculation_options = options(
    click.option(
        "--speculate",
        type=click.Choice(["auto", "off"]),
        default="auto",
        help="Verify several guessed tokens in a step, where that is faster.",
    ),
    click.option(
        "--draft-model",
        metavar="MODEL",
        help="A small model with the same vocabulary, to take guesses from.",
    ),
)
model_option = click.option(
    "--model", required=True, metavar="MODEL", help="A Hugging Face name, a folder or a file."
)
model_code_option = click.option(
    "--model-code",
    metavar="FILE.py",
    help="Run this Python file, which defines the model's architecture.",
)
tokenizer_option = click.option(
    "--tokenizer",
    metavar="MODEL",
    show_default="the model's",
    help="Where to take the tokenizer from.",
)
debug_option = click.option(
    "--debug",
    is_flag=True,
    expose_value=False,
    callback=_note_debug,
    help="Show a traceback with an error.",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object, and nothing else on stdout."
)
compute_options = options(
    click.option(
        "--threads",
        type=click.IntRange(1, 1024),
        metavar="N",
        show_default="the cores available",
        help="Threads to compute on.",
    ),
    click.option(
        "--device",
        type=click.Choice(["auto", "cpu", "gpu"]),
        default="auto",
        help="Where to compute. auto is the GPU once `doctor` has approved it, and else the CPU.",
    ),
    click.option(
        "--profile",
        is_flag=True,
        expose_value=False,
        callback=_start_profile,
        help="At the end, print the time, calls and bytes of each primitive to stderr.",
    ),
    debug_option,
)


def use_hardware(threads: int | None, device: str) -> None:
    """Apply `--threads` and `--device`."""
    import lazulite.core as mx
    from lazulite.core.runtime.devices import missing_gpu_reason

    if device == "gpu" and (reason := missing_gpu_reason()):
        raise ValueError(f"--device gpu is not available here: {reason}. Use --device cpu.")
    if device != "auto":
        mx.set_default_device(mx.gpu if device == "gpu" else mx.cpu)
    if threads is not None:
        mx.set_num_threads(threads)
