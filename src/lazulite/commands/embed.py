"""`lazulite embed` and `lazulite rerank`."""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lazulite.commands import flags
from lazulite.commands.help import Command
from lazulite.commands.progress import progress_bar
from lazulite.commands.prompting import Text, read_stdin
from lazulite.commands.reporting import note, peak_memory_mb, print_json
from lazulite.commands.streams import inert

if TYPE_CHECKING:
    from lazulite.embedding import Encoded

_POOLINGS = ("mean", "cls", "lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens")

_input_options = flags.options(
    click.option("--text", "texts", type=Text(), multiple=True, help="A text. Repeat it for more."),
    click.option(
        "--texts-file",
        type=click.Path(allow_dash=True, readable=False),
        metavar="FILE",
        help="A text on each line, or strings in a .json or .jsonl file; - reads stdin.",
    ),
    click.option("--truncate", is_flag=True, help="Cut texts that are too long, and say so."),
    flags.setting("--max-length", flags.COUNT, "the model's", "The most tokens of a text."),
)
_model_options = flags.options(
    flags.setting(
        "--dtype",
        click.Choice(["float32", "float16", "bfloat16"]),
        "float32",
        "What to compute in.",
    ),
    flags.quantize_option("Quantize the weights as they load."),
    flags.activation_bits_option,
    click.option("--adapter-path", metavar="PATH", help="A LoRA adapter to use with the model."),
    flags.tokenizer_option,
    flags.model_code_option,
    flags.compute_options,
    flags.json_option,
)


@click.command(
    cls=Command,
    epilog="""\b
Examples:
  lazulite embed --model sentence-transformers/all-MiniLM-L6-v2 --text "A cat." --text "A kitten."
  lazulite embed --model intfloat/e5-small-v2 --prompt "passage: " --texts-file a.txt --out a.npy
""",
)
@flags.model_option
@_input_options
@click.option("--out", metavar="FILE.npy", show_default="stdout", help="Where to save the vectors.")
@click.option(
    "--prompt", type=Text(), show_default="the model's", help="Put this before each text."
)
@click.option(
    "--prompt-name", metavar="NAME", help="The same, from the model's own, such as query."
)
@flags.setting("--pooling", click.Choice(_POOLINGS), "the model's", "How tokens become one vector.")
@click.option(
    "--normalize/--no-normalize",
    default=None,
    show_default="the model's",
    help="Give each vector length 1.",
)
@flags.setting("--dimensions", flags.COUNT, "all", "Keep only the first numbers of each vector.")
@_model_options
def embed(
    out: str | None,
    prompt: str | None,
    prompt_name: str | None,
    normalize: bool | None,
    dimensions: int | None,
    truncate: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Turn texts into vectors.

    Each text's vector is printed on a line of its own, as a JSON list, unless --out saves them all.
    """
    path = None if out in (None, "-") else _destination(str(out))
    texts, model = _load("embed", **options)
    started = time.perf_counter()
    with _advising(model):
        encoded = model.encode(texts, prompt=prompt, prompt_name=prompt_name, truncate=truncate)
    statistics = _statistics(encoded, model.max_length)
    with progress_bar("Embedding") as progress:
        vectors = model.run(encoded, dimensions=dimensions, normalize=normalize, progress=progress)
    seconds = time.perf_counter() - started

    if path is not None:
        import lazulite.core as mx

        mx.save(str(path), vectors)
        note(f"Wrote {len(texts):,} x {vectors.shape[1]:,} numbers to {path}.")
    if as_json:
        shape = {"dimensions": vectors.shape[1]}
        print_json({"embeddings": vectors.tolist(), **shape, **statistics, **_costs(seconds)})
    elif path is None:
        for vector in vectors:
            click.echo(json.dumps([float(f"{number:.9g}") for number in vector.tolist()]))


@click.command(
    cls=Command,
    epilog="""\b
Example:
  lazulite rerank --model cross-encoder/ms-marco-MiniLM-L6-v2 --query "Why rain?" --texts-file a.txt
""",
)
@flags.model_option
@click.option("--query", required=True, type=Text(), help="What the texts should answer.")
@_input_options
@flags.setting("--top", flags.COUNT, "all", "How many of the best texts to list.")
@click.option("--raw", is_flag=True, help="Give the logits, without the model's activation.")
@_model_options
def rerank(
    query: str, top: int | None, raw: bool, truncate: bool, as_json: bool, **options: Any
) -> None:
    """Score how well each text answers a query.

    It lists the texts, the best first, each after its score and its number. Under --json the scores
    keep the order of the texts.
    """
    texts, model = _load("rerank", **options)
    started = time.perf_counter()
    with _advising(model):
        encoded = model.encode(query, texts, truncate=truncate)
    statistics = _statistics(encoded, model.max_length)
    with progress_bar("Scoring") as progress:
        scores = model.run(encoded, raw=raw, progress=progress)
    seconds = time.perf_counter() - started

    rows = scores.reshape(len(texts), -1).tolist()
    ranking = sorted(range(len(texts)), key=lambda index: -rows[index][-1])[:top]
    labels = {"labels": model.labels} if len(model.labels) > 1 else {}
    if as_json:
        fields = {"scores": scores.tolist(), "ranking": ranking, **labels}
        return print_json(fields | statistics | _costs(seconds))
    if labels:
        note(f"The scores are of {', '.join(model.labels)}. The last sets the order.")
    for index in ranking:
        columns = [*(f"{score:.6g}" for score in rows[index]), str(index + 1), texts[index]]
        click.echo("\t".join(inert(column.replace("\n", " ")) for column in columns))


def _load(
    task: Any,
    model: str,
    texts: Sequence[str],
    texts_file: str | None,
    threads: int | None,
    device: str,
    **options: Any,
) -> tuple[list[str], Any]:
    """The texts and then the model, which may have to be downloaded."""
    if bool(texts) == (texts_file is not None):
        raise click.UsageError("Give either --text or --texts-file.")
    flags.use_hardware(threads, device)

    from lazulite.embedding import inputs, load_encoder

    if texts_file == "-":
        texts = inputs.parse_texts(read_stdin(), "stdin")
    elif texts_file is not None:
        texts = inputs.read_texts(texts_file)
    with progress_bar("Quantizing") as progress:
        return list(texts), load_encoder(model, task=task, progress=progress, **options)


def _destination(out: str) -> Path:
    path = Path(out).expanduser()
    if path.suffix != ".npy":
        raise click.UsageError(f"--out must name a file that ends in .npy, not {out}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--out names a file in {path.parent}, which is not a folder.")
    return path


@contextlib.contextmanager
def _advising(model: Any) -> Iterator[None]:
    """Names the flags that let a long text through."""
    from lazulite.embedding import TooLong

    try:
        yield
    except TooLong as error:
        most = model.model.context_length
        longer = f" --max-length allows up to {most:,}." if error.limit < most else ""
        raise ValueError(
            f"Text {error.index + 1:,} needs {error.length:,} tokens, but the model takes "
            f"{error.limit:,}. Split it, or cut it with --truncate.{longer}"
        ) from error


def _statistics(encoded: Sequence["Encoded"], limit: int) -> dict[str, Any]:
    from lazulite.embedding.running import report_cuts

    report_cuts(encoded, limit)
    truncated = [index for index, text in enumerate(encoded) if text.cut]
    return {"tokens": sum(len(text.tokens) for text in encoded), "truncated": truncated}


def _costs(seconds: float) -> dict[str, float]:
    return {"seconds": round(seconds, 3), "peak_memory_mb": round(peak_memory_mb(), 1)}
