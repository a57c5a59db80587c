"""`lazulite train llama`, which is also `lazulite train lm`."""

import shlex
from pathlib import Path
from typing import Any

import click

from lazulite.commands.flags import (
    COUNT,
    FRACTION,
    POSITIVE,
    activation_bits_option,
    dtype_option,
    model_code_option,
    options,
    quantize_option,
    setting,
    tokenizer_option,
)
from lazulite.commands.help import Command
from lazulite.commands.training import (
    TRAINING_SECTIONS,
    report_training,
    start_training,
    training_options,
)

_COUNT_OR_ALL = click.IntRange(-1, 2**31 - 1)

# These also serve `lazulite evaluate`.
reading_options = options(
    model_code_option,
    tokenizer_option,
    click.option(
        "--mask-prompt/--no-mask-prompt",
        default=True,
        help="Count only the answers of JSONL rows in the loss.",
    ),
    quantize_option("Quantize the frozen weights as they are loaded."),
    dtype_option("The type of the frozen weights and the activations."),
    activation_bits_option,
)
_lora_options = options(
    click.option("--lora", is_flag=True, help="Train an adapter, and leave the model as it is."),
    click.option(
        "--fine-tune-type", type=click.Choice(["lora", "full"]), help="mlx-lm's way to say --lora."
    ),
    setting("--lora-rank", COUNT, "8", "The rank of each update."),
    setting("--lora-scale", POSITIVE, "2", "The factor on each update: peft's alpha / rank."),
    setting("--lora-dropout", FRACTION, "0", "Dropout on the updates' inputs."),
    click.option(
        "--lora-targets",
        metavar="NAMES",
        show_default="every linear layer in the blocks, and no experts",
        help="The matrices to adapt, as in q_proj,v_proj.",
    ),
    setting("--lora-layers --num-layers", _COUNT_OR_ALL, "all", "Adapt only the last N blocks."),
    click.option(
        "--adapter-path",
        "--resume-adapter-file",
        "adapter_path",
        metavar="PATH",
        help="An adapter to start from. The result goes to --out.",
    ),
)
_architecture_options = options(
    setting("--hidden-size", COUNT, "128", "A new model's width."),
    setting("--layers", COUNT, "4", "A new model's blocks."),
    setting("--heads", COUNT, "one for each 32 of width", "A new model's attention heads."),
    setting("--kv-heads", COUNT, "--heads", "A new model's heads of keys and values."),
    setting("--vocab-size", COUNT, "512 to 8192, by the data's size", "A new tokenizer's pieces."),
)


@click.command(
    cls=Command,
    sections={"--data": "Data and model", "--lora": "LoRA", "--hidden-size": "From scratch"}
    | TRAINING_SECTIONS,
    epilog="""\b
Examples:
  lazulite train llama --data plays.txt --out plays
  lazulite train llama --model HuggingFaceTB/SmolLM2-135M-Instruct --lora \\
      --data answers.jsonl --out adapter
""",
)
@click.option(
    "--data",
    required=True,
    metavar="PATH",
    help="Plain text, JSONL, or a folder with train.jsonl and valid.jsonl.",
)
@click.option(
    "--model",
    metavar="MODEL",
    show_default="a new one",
    help="The model to fine-tune: a Hugging Face name, a folder or a file.",
)
@setting(
    "--context --max-seq-length",
    COUNT,
    "the longest row; for text 512, or 256 from scratch",
    "The most tokens in an example.",
)
@reading_options
@click.option(
    "--checkpoint-activations",
    "--grad-checkpoint",
    "checkpoint_activations",
    is_flag=True,
    help="Save memory by computing each block twice.",
)
@setting(
    "--validation-batches --val-batches",
    _COUNT_OR_ALL,
    "25, or fewer in a shorter run",
    "The most batches that a validation scores; -1 for all.",
)
@_lora_options
@_architecture_options
@training_options(
    steps="1000 from scratch",
    epochs="3 with --model",
    batch_size="16 from scratch, else 4",
    learning_rate="0.003 from scratch, 5e-4 with LoRA, else 5e-5",
    weight_decay="0.1 from scratch; else 0.01 with adamw, or 0",
    clip_norm="1",
    eval_every="a tenth of the run, and at least 25",
)
def llama(fine_tune_type: str | None, **flags: Any) -> None:
    """Train a language model, or fine-tune one.

    Without --model it trains a new LLaMA from scratch. With a model of any family, all the weights
    train, or with --lora only a small adapter. JSONL rows have "text", or "prompt" and
    "completion", or "messages", or the fields of ShareGPT or Alpaca.

    `lazulite train lm` is another name for this command.
    """
    if fine_tune_type == "full":
        if flags["lora"] or flags["adapter_path"] or flags["lora_layers"] not in (None, -1):
            raise click.UsageError("--fine-tune-type full trains every weight, so without LoRA.")
        # mlx-lm's files keep their LoRA settings, whatever the type.
        flags = {name: value for name, value in flags.items() if not name.startswith("lora")}
    elif fine_tune_type == "lora":
        flags["lora"] = True
    as_json = start_training(flags)

    from lazulite.train import train_llama

    summary = train_llama(**flags)
    report_training(summary, flags["out"], as_json, f"Try it: {_trial(flags)}")


def _trial(flags: dict[str, Any]) -> str:
    """The command that runs what was trained."""
    words = ["lazulite", "generate", "--model", flags["out"]]
    if Path(flags["out"], "adapter_config.json").exists():
        words[-1:] = [flags["model"], "--adapter-path", flags["out"]]
        for name in ("tokenizer", "quantize", "dtype"):
            words += [f"--{name}", flags[name]] if flags[name] else []
    if flags["model_code"]:
        words += ["--model-code", flags["model_code"]]
    return f"{shlex.join(words)} --prompt TEXT"
