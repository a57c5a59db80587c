"""`train_llama`, which puts together a model, its data and a run."""

import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any, Unpack

import lazulite.core as mx
from lazulite.convert import save_model
from lazulite.convert.probe import Probe
from lazulite.convert.record import Record, weights_digest, write_record
from lazulite.core.io.blocks import to_affine
from lazulite.files.text import read_text
from lazulite.formats import Blocks, Checkpoint, Quantized, TokenizerData, read_tokenizer
from lazulite.formats.adapters import Adapter, read_adapter, write_adapter
from lazulite.formats.sources import Source, read_stored
from lazulite.loading import load
from lazulite.models import LanguageModel
from lazulite.models.known_settings import refuse_for_training
from lazulite.models.loading import model_tensors
from lazulite.models.lora import adapter_of, add_lora, apply_adapter, switched_off
from lazulite.text import Tokenizer
from lazulite.train.checkpoints import saved_identity
from lazulite.train.language.data import Examples, Tokenization
from lazulite.train.language.documents import Documents, find_file
from lazulite.train.language.evaluation import VALIDATION_NAMES, choose_context
from lazulite.train.language.probing import calibration_tokens, probe_examples
from lazulite.train.language.scratch import Architecture, new_model, train_tokenizer
from lazulite.train.language.task import VALIDATION_BATCHES, LanguageTask
from lazulite.train.run import Run
from lazulite.train.settings import RunOptions, RunSettings, require_whole
from lazulite.train.task import digest
from lazulite.utils import tree_flatten

_LOGGER = logging.getLogger(__name__)
_FROM_SCRATCH = RunSettings(
    steps=1000, batch_size=16, learning_rate=3e-3, weight_decay=0.1, clip_norm=1.0
)
_IN_FULL = RunSettings(epochs=3, batch_size=4, learning_rate=5e-5, clip_norm=1.0)
_WITH_LORA = replace(_IN_FULL, learning_rate=5e-4)
_NEW_CONTEXT = 256


@dataclass(frozen=True)
class _LoRA:
    rank: int = 8
    scale: float = 2.0
    dropout: float = 0.0
    targets: Sequence[str] | None = None
    layers: int | None = None

    def __post_init__(self) -> None:
        require_whole("lora_rank", self.rank, 1)
        require_whole("lora_layers", self.layers, 1)
        if not self.scale > 0:
            raise ValueError(f"lora_scale must be above 0, not {self.scale}.")


def train_llama(
    data: Source,
    out: Source,
    *,
    model: Source | None = None,
    model_code: Source | None = None,
    tokenizer: Source | None = None,
    context: int | None = None,
    mask_prompt: bool = True,
    validation: Source | None = None,
    validation_fraction: float | None = None,
    validation_batches: int | None = None,
    checkpoint_activations: bool = False,
    lora: bool = False,
    lora_rank: int | None = None,
    lora_scale: float | None = None,
    lora_dropout: float | None = None,
    lora_targets: str | Sequence[str] | None = None,
    lora_layers: int | None = None,
    adapter_path: Source | None = None,
    quantize: str | None = None,
    dtype: str | None = None,
    hidden_size: int | None = None,
    layers: int | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    vocab_size: int | None = None,
    **options: Unpack[RunOptions],
) -> dict[str, Any]:
    """Train on the text or the JSONL in `data`, save the result in `out`, and return a summary.

    Without `model`, a new LLaMA of `hidden_size`, `layers` and so on is trained from scratch. With
    a language model of any family, all its weights are fine-tuned; or an adapter alone, if `lora`,
    any `lora_` setting or an `adapter_path` to start from is given.

    Each keyword is the flag of `lazulite train llama` of that name, and None is its default.
    """
    if isinstance(lora_targets, str):
        lora_targets = lora_targets.replace(",", " ").split()
    sizes = _given(
        hidden_size=hidden_size,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        vocab_size=vocab_size,
    )
    adapting = _given(
        rank=lora_rank,
        scale=lora_scale,
        dropout=lora_dropout,
        targets=None if lora_targets is None else sorted(lora_targets),
        layers=None if lora_layers == -1 else lora_layers,
    )
    lora = lora or bool(adapting) or adapter_path is not None
    _require_one_way(model, tokenizer, lora, sizes, _given(quantize=quantize, dtype=dtype))
    if model is None and model_code is not None:
        raise ValueError("--model-code defines the architecture of a --model. Name one.")
    architecture, new_lora = Architecture(**sizes), _LoRA(**adapting)
    adapter = None if adapter_path is None else _adapter_to_continue(adapter_path, adapting)
    require_whole("context", context, 1)
    require_whole("validation_batches", None if validation_batches == -1 else validation_batches, 1)
    defaults = _FROM_SCRATCH if model is None else _WITH_LORA if lora else _IN_FULL

    with Run(out, defaults.updated(**options)) as run:
        parts = _split(data, validation, validation_fraction, run.settings.seed)
        cache, identity = run.folder / "cache", _data_identity(*parts)
        identity["method"] = "scratch" if model is None else "lora" if lora else "full"
        identity |= _code_identity(model_code, run.folder)
        limit, saved = context, saved_identity(run.folder) or {}
        with run.first_process_first():
            if model is None:
                vocabulary = (
                    train_tokenizer(parts[0], architecture.vocab_size, cache)
                    if tokenizer is None
                    else read_tokenizer(tokenizer)
                )
                words, context = Tokenizer(vocabulary), context or _NEW_CONTEXT
                size = words.vocab_size
                identity |= asdict(architecture)
            else:
                # Small updates vanish in weights of half precision, so those that train have none.
                dtype = dtype if lora else "float32"
                network, words, source = _pretrained(
                    model, model_code, tokenizer, dtype, quantize, lora
                )
                assert source.tokenizer is not None
                vocabulary, size = source.tokenizer, network.config.vocab_size
                limit = limit or network.context_length
                context = choose_context(network, context, parts[0])
                identity |= {
                    "model": _weights_digest(network, saved.get("model")),
                    "dtype": dtype,
                    "quantize": quantize,
                }
            earlier = _earlier_release_identity(run.folder)
            spelling = _tokenizer_digest(vocabulary, words.eos_token_ids, earlier.get("tokenizer"))
            tokenization = Tokenization(words, spelling, size, context, mask_prompt, cache, limit)
            if earlier:
                # Its checkpoint is a place in the examples that it began with.
                _LOGGER.info("An earlier release began this run, which keeps its cached examples.")
                tokenization = replace(tokenization, limit=context, version=1)
            else:
                identity["examples_version"] = tokenization.version
                if any(part.has_rows for part in parts if part):
                    identity["context for rows"] = limit
            training, held_out = _examples(tokenization, *parts, validation_fraction)
        if model is None:
            longest = max(context, training.longest, held_out.longest if held_out else 0)
            network, source = new_model(architecture, vocabulary, words, longest, run.folder)
        identity |= {"tokenizer": spelling, "context": context, "mask_prompt": mask_prompt}
        identity["validation_batches"] = validation_batches

        write = functools.partial(save_model, model=network, source=source, keep_settings=True)
        base = weights_digest(model_tensors(network)) if lora else ""
        if adapter is not None:
            adapter = replace(adapter, dropout=adapting.get("dropout", adapter.dropout))
            apply_adapter(network, adapter)
            identity["adapter"] = _weights_digest(network, saved.get("adapter"))
            identity["lora_dropout"] = adapter.dropout
            write = functools.partial(_save_adapter, network, str(model), adapter.dropout)
        elif lora:
            add_lora(network, **asdict(new_lora))
            identity |= {f"lora_{name}": value for name, value in asdict(new_lora).items()}
            write = functools.partial(_save_adapter, network, str(model), new_lora.dropout)

        if held_out is None and run.settings.patience:
            raise ValueError("--patience needs validation data, and this run has none.")
        scored = _validation_limit(validation_batches, run.settings, len(training))
        trained = sum(weight.size for _, weight in tree_flatten(network.trainable_parameters()))
        _LOGGER.info(
            f"Training {trained:,} parameters on {len(training):,} examples of up to "
            f"{training.longest:,} tokens, and validating on {len(held_out or ()):,}."
        )
        task = LanguageTask(
            network, training, held_out, scored, checkpoint_activations, identity, write
        )
        summary = run.fit(task) | {"trainable_parameters": trained}
        if model is not None and run.group.rank() == 0:
            probe = Probe.of(network, probe_examples(held_out or training))
            if lora:
                with switched_off(network):
                    probe = probe.against(network)
            else:
                probe = probe.against(load(model, model_code=model_code, tokenizer=tokenizer)[0])
            write_record(run.folder, Record(probe, calibration_tokens(training), base, quantize))
        return summary


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _require_one_way(
    model: Source | None,
    tokenizer: Source | None,
    lora: bool,
    sizes: dict[str, Any],
    storage: dict[str, Any],
) -> None:
    if model is None and lora:
        raise ValueError("LoRA adapts a trained model. Name one with --model.")
    if model is not None and sizes:
        hint = " --lora-layers limits LoRA." if "layers" in sizes else ""
        raise ValueError(f"{_flag(min(sizes))} shapes a new model, so not --model.{hint}")
    if tokenizer is not None and "vocab_size" in sizes:
        raise ValueError("--vocab-size is for a new tokenizer, so it cannot go with --tokenizer.")
    if not lora and storage not in ({}, {"dtype": "float32"}):
        raise ValueError(
            f"{_flag(max(storage))} is for the frozen weights under --lora. "
            "Weights that are trained are float32."
        )


def _adapter_to_continue(path: Source, adapting: dict[str, Any]) -> Adapter:
    adapter = read_adapter(path)
    first = next(iter(adapter.updates.values()))
    # A --config file that made the adapter may well repeat these.
    own = {"rank": first.rank, "scale": first.scale, "dropout": adapting.get("dropout")}
    for name, value in adapting.items():
        if own.get(name) != value:
            raise ValueError(f"{path} has its own {_flag(f'lora_{name}')}. Leave that out.")
    return adapter


def _split(
    data: Source, validation: Source | None, fraction: float | None, seed: int
) -> tuple[Documents, Documents | None]:
    if validation is not None and fraction is not None:
        raise ValueError("Give either validation or validation_fraction, not both.")
    if not 0 <= (fraction or 0) < 1:
        raise ValueError(f"validation_fraction must be from 0 to below 1, not {fraction}.")
    training, folder = Documents.find(data, ["train"]), Path(data).expanduser()
    if validation is None and fraction is None and folder.is_dir():
        validation = find_file(folder, VALIDATION_NAMES)
    if validation is not None:
        return training, Documents.find(validation, VALIDATION_NAMES)
    return (training, None) if fraction == 0 else training.split(fraction or 0.1, seed)


def _data_identity(training: Documents, held_out: Documents | None) -> dict[str, Any]:
    return {
        "data": training.digest,
        "validation": None if held_out is None or held_out.fraction else held_out.digest,
        "validation_fraction": training.fraction,
    }


def _code_identity(model_code: Source | None, folder: Path) -> dict[str, Any]:
    """A checkpoint knows the code by its digest alone, so it cannot have any file run."""
    if model_code is not None:
        return {"model_code": digest(read_text(Path(model_code).expanduser()))}
    if "model_code" in (saved_identity(folder) or {}):
        raise ValueError(
            f"The run in {folder} began with --model-code. Name that file again to resume it."
        )
    return {}


def _earlier_release_identity(folder: Path) -> dict[str, Any]:
    """The identity in the folder's checkpoint, if that dates from before examples had versions."""
    identity = saved_identity(folder) or {}
    return {} if "examples_version" in identity else identity


def _tokenizer_digest(vocabulary: TokenizerData, end_tokens: set[int], earlier: object) -> str:
    """The `earlier` digest stands if it differs only in that fewer end tokens were known."""

    def with_ends(ends: Sequence[int]) -> str:
        return digest(vocabulary.serialized, json.dumps([vocabulary.config.values, ends]))

    ends = sorted(end_tokens)
    current = with_ends(ends)
    fewer = (some for count in (1, 2, 3, 0) for some in combinations(ends[:16], count))
    if isinstance(earlier, str) and earlier != current and earlier in map(with_ends, fewer):
        return earlier
    return current


def _examples(
    tokenization: Tokenization,
    training: Documents,
    held_out: Documents | None,
    asked_fraction: float | None,
) -> tuple[Examples, Examples | None]:
    examples = tokenization.examples(training)
    if not examples:
        raise ValueError(f"{training.path} has nothing to train on.")
    validation = None if held_out is None else tokenization.examples(held_out)
    if held_out is not None and not validation:
        if not held_out.fraction:
            raise ValueError(f"{held_out.path} has nothing to validate on.")
        if asked_fraction and tokenization.version > 1:
            raise ValueError(
                f"--validation-fraction {asked_fraction} of {held_out.path} holds nothing to "
                "validate on. Raise it, or give 0."
            )
        _LOGGER.warning(
            "A tenth of %s holds nothing to score, so the run is not validated.", held_out.path
        )
    return examples, validation or None


def _validation_limit(batches: int | None, settings: RunSettings, examples: int) -> int | None:
    """How many examples a validation scores at most."""
    if batches is None:
        # Not `steps`, which a resumed run may raise: its losses must stay comparable.
        length = settings.resolved(examples).decay_steps or VALIDATION_BATCHES
        batches = min(length, VALIDATION_BATCHES)
    return None if batches == -1 else batches * settings.batch_size


def _pretrained(
    model: Source,
    model_code: Source | None,
    tokenizer: Source | None,
    dtype: str | None,
    quantize: str | None,
    lora: bool,
) -> tuple[LanguageModel, Tokenizer, Checkpoint]:
    network, words = load(
        model,
        model_code=model_code,
        tokenizer=tokenizer,
        dtype=dtype,
        quantize=quantize,
        max_damage=1,
    )
    refuse_for_training(network.settings)
    if not lora and not all(isinstance(t, mx.array) for t in model_tensors(network).values()):
        raise ValueError(
            f"{model} is quantized, so only an adapter can be trained on it. "
            "Add --lora, or first run `lazulite convert --dequantize`."
        )
    return network, words, read_stored(model, tokenizer)


def _weights_digest(model: LanguageModel, earlier: object) -> str:
    """The `earlier` digest stands if it is that of the same blocks in the affine layout.

    Releases before 0.1.2 loaded GGUF files so.
    """
    current = _sampled_digest(dict(tree_flatten(model.parameters())))
    if not isinstance(earlier, str) or earlier == current:
        return current
    arrays: dict[str, mx.array] = {}
    for name, tensor in model_tensors(model).items():
        held = to_affine(tensor) if isinstance(tensor, Blocks) else tensor
        if not isinstance(held, Quantized | mx.array):
            return current
        arrays |= held.named_parts(name) if isinstance(held, Quantized) else {name: held}
    return earlier if _sampled_digest(arrays) == earlier else current


def _sampled_digest(weights: dict[str, mx.array]) -> str:
    """A few hundred values of every tensor tell models apart. It empties `weights` as it goes."""
    samples = []
    for name in sorted(weights):
        w = weights.pop(name)
        samples.append(mx.contiguous(w.reshape(-1)[:: w.size // 256 + 1].astype(mx.float32)))
        mx.eval(samples[-1])
    return digest(bytes(mx.concatenate(samples)))


def _save_adapter(model: LanguageModel, base: str, dropout: float, folder: Path) -> None:
    adapter = adapter_of(model, folder, dropout)
    write_adapter(folder, adapter, base, model.paths().blocks)
