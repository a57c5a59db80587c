"""Converting a model, and saving one that is in memory."""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import lazulite.core as mx
from lazulite.convert.budget import Budget
from lazulite.convert.calibration import Calibration
from lazulite.convert.fusing import Fuser
from lazulite.convert.gguf_adapter import export_adapter
from lazulite.convert.gguf_export import export_gguf, gguf_metadata
from lazulite.convert.importance import read_importance
from lazulite.convert.journal import Journal
from lazulite.convert.recipe import Progress, Recipe
from lazulite.convert.sensitivity import sample_text
from lazulite.convert.survival import Guard, checked_max_damage
from lazulite.files.staging import claimed, is_draft
from lazulite.files.text import read_text
from lazulite.formats import Checkpoint, Packed, Settings, Tensor, saving
from lazulite.formats.adapters import is_adapter, read_adapter
from lazulite.formats.folder import CONFIG, preferred_weights, weight_files
from lazulite.formats.gguf import is_gguf
from lazulite.formats.settings import read_settings
from lazulite.formats.sources import Source
from lazulite.models import LanguageModel
from lazulite.models.loading import (
    checkpoint_of,
    float_dtype,
    prevailing_dtype,
    read_model,
    stored_names,
    stored_tensors,
)
from lazulite.models.lora import fitted
from lazulite.models.spelling.gguf import gguf_spelling
from lazulite.text import Tokenizer
from lazulite.text.loading import open_tokenizer

_log = logging.getLogger(__name__)
_NOT_FOLDERS = (".safetensors", ".bin", ".pt", ".pth", ".npy", ".onnx")


@dataclass(frozen=True)
class Converted:
    """What `convert` wrote. `bytes` counts the files of weights, `bits_per_weight` the tensors.

    If the training was checked, `kl_divergence` is that of the result from the trained model, and
    `untrained_kl_divergence` is that of the model which the training began with.
    """

    path: Path
    bytes: int
    bits_per_weight: float
    kl_divergence: float | None = None
    untrained_kl_divergence: float | None = None


def convert(
    model: Source,
    dest: Source,
    *,
    dtype: mx.Dtype | str | None = None,
    quantize: str | None = None,
    q_bits: int | None = None,
    q_group_size: int | None = None,
    bits_per_weight: float | None = None,
    calibrate: Source | None = None,
    imatrix: Source | None = None,
    dequantize: bool = False,
    adapter_path: Source | None = None,
    max_damage: float | None = None,
    base: Source | None = None,
    model_code: Source | None = None,
    tokenizer: Source | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> Converted:
    """Write a model in another format. The output appears whole or not at all.

    Args:
        model: A Hugging Face name, a folder or a file. An adapter is written by itself, as GGUF.
        dest: A folder, or a file that ends in .gguf or .npz.
        dtype: float32, float16 or bfloat16. By default each tensor keeps its type.
        quantize: "q4" or "q8". A GGUF file also takes llama.cpp's presets, such as "Q5_K_M", and
            there the two are Q4_K_M and Q8_0.
        q_bits, q_group_size: Override the preset, which is then "q4" by default.
        bits_per_weight: In place of a preset, the most that all tensors may take on average. Each
            matrix gets its bits by how much its errors matter.
        calibrate: A text file on which to lessen the error of quantizing. A run that was stopped
            goes on from its last finished block.
        imatrix: An importance matrix from llama-imatrix, to guide the rounding in place of a text.
        dequantize: Expand quantized matrices.
        adapter_path: A LoRA adapter to fuse into the weights. By default they are widened as far
            as its update needs. A `dtype` that would lose it is refused.
        max_damage: The share of an adapter's or a fine-tune's effect that quantizing may lose, by
            default 0.005. Past it the model is calibrated, and "q4" then gets more bits. If that is
            not enough, nothing is written. 1 quantizes as asked.
        base: If `model` is an adapter, the model that it goes with. By default, the one it names.
        model_code: A Python file to run, which defines the model's architecture.
        tokenizer: Where to take the tokenizer from, if not from the model.
        force: Replace a model at `dest`.
        progress: Called with the number of values done, and their total.
    """
    if bits_per_weight is not None and any(x is not None for x in (quantize, q_bits, q_group_size)):
        raise ValueError("Give the bits a weight, or else a preset or its bits and groups.")
    if bits_per_weight is not None and not 0 < bits_per_weight < math.inf:
        raise ValueError(f"The bits a weight must be a positive number, not {bits_per_weight}.")
    if calibrate is not None and imatrix is not None:
        raise ValueError("Give a text to calibrate on or an importance matrix. A text loses less.")
    implying = (q_bits, q_group_size, bits_per_weight, calibrate, imatrix)
    if quantize is None and any(x is not None for x in implying):
        quantize = "q4"
    if quantize is not None and dequantize:
        raise ValueError("A conversion either quantizes or dequantizes, not both.")
    path, dtype = _destination(dest, force), float_dtype(dtype)
    suffix, share = path.suffix.lower(), checked_max_damage(max_damage)
    if base is not None or is_adapter(model):
        if suffix != ".gguf" or quantize or dequantize or adapter_path is not None:
            raise ValueError(
                f"An adapter by itself is written only as a .gguf file, unquantized. To fuse "
                f"{model}, convert its model and give it as --adapter-path."
            )
        with claimed(path):
            _destination(dest, force)
            bits = export_adapter(model, path, base, dtype, model_code, tokenizer, share)
        return Converted(path, path.stat().st_size, bits)
    text = None if calibrate is None else read_text(Path(calibrate).expanduser())
    adapter = None if adapter_path is None else read_adapter(adapter_path)
    recipe = Recipe(
        layout="gguf" if suffix == ".gguf" else "mlx",
        dtype=dtype,
        preset=quantize,
        bits=q_bits,
        group_size=q_group_size,
        dequantize=dequantize,
        importance=None if imatrix is None else read_importance(Path(imatrix).expanduser()),
    )

    network, checkpoint = read_model(model, tokenizer, model_code, generates=False)
    _announce_text_only(path, checkpoint)
    unquantized = gguf_spelling(network).float32 if suffix == ".gguf" else ()
    needs_tokenizer = suffix == ".gguf" or text is not None or bits_per_weight is not None
    opened = open_tokenizer(checkpoint) if checkpoint.tokenizer or needs_tokenizer else None
    journal, tokens = None, None
    if opened and text is not None:
        tokens = opened.encode(text)
        sources = [checkpoint.path, adapter and adapter.path, model_code]
        journal = Journal(path, [Path(s).expanduser() for s in sources if s], dtype)
        recipe = replace(recipe, calibration=Calibration(tokens, journal))
    if opened and bits_per_weight is not None:
        budget = Budget(bits_per_weight, tokens or opened.encode(sample_text()))
        recipe = replace(recipe, budget=budget)
    guard = Guard.of(network, checkpoint, adapter, share)
    if guard is not None and (fault := guard.settle_base()):
        raise ValueError(f"{fault} --max-damage 1 fuses it all the same.")
    recipe = replace(
        recipe,
        unquantized=unquantized,
        fuser=None if adapter is None else Fuser(fitted(adapter, network, checkpoint.tensors)),
    ).wide_enough_for(checkpoint)
    dtype = recipe.dtype or prevailing_dtype(checkpoint.tensors)
    is_packed = any(isinstance(tensor, Packed) for tensor in checkpoint.tensors.values())
    is_quantized = quantize is not None or (is_packed and not dequantize)
    about = _described(network, checkpoint, opened, dtype, is_quantized=is_quantized)
    count = sum(tensor.size for tensor in checkpoint.tensors.values())

    def tensors() -> Iterator[tuple[str, Tensor]]:
        if survivor is not None:
            yield from survivor.tensors.items()
        else:
            yield from recipe.apply(network, checkpoint, progress)
            if recipe.fuser is not None and share < 1:
                recipe.fuser.require_kept("this quantization" if recipe.preset else dtype.name)
        # Another program may have put something there meanwhile.
        _destination(dest, force)

    with claimed(path):
        _destination(dest, force)
        # A half type can round a fine-tune away. An adapter's update is rounded so that it stays.
        is_lossy = recipe.preset or (adapter is None and recipe.dtype in (mx.float16, mx.bfloat16))
        survivor = None
        if guard and is_lossy:
            if opened and suffix == ".gguf":
                gguf_metadata(path, network, checkpoint, opened)  # It refuses before the slow work.
            survivor = guard.for_a_file(recipe, progress)
            recipe = survivor.recipe
        if opened and suffix == ".gguf":
            stored = export_gguf(path, network, checkpoint, opened, tensors(), recipe.file_type)
        elif suffix == ".npz":
            stored = saving.write_npz(path, about, stored_tensors(network, tensors()))
        else:
            names = stored_names(network)
            stored = saving.write_folder(path, about, names, stored_tensors(network, tensors()))
        if journal is not None:
            journal.remove()
        files = weight_files(path) if path.is_dir() else [path]
        size = sum(file.stat().st_size for file in files)
    return Converted(
        path, size, round(8 * stored / count, 3), *(survivor.damage if survivor else ())
    )


def save_model(
    folder: Source, model: LanguageModel, source: Checkpoint, *, keep_settings: bool = False
) -> None:
    """Save a model as a folder or a .gguf file, with the settings and the tokenizer of `source`.

    It replaces the model in `folder`, if there is one, and leaves other files there alone. With
    `keep_settings`, the settings and the tokenizer files that are there already stay too.
    """
    path = Path(folder).expanduser()
    if not keep_settings:
        _refuse_strays(path)
    empty, checkpoint = checkpoint_of(model, source)
    if path.is_dir() and {"vision_config", "audio_config"} & _former_settings(path):
        raise FileExistsError(
            f"{path} holds a multimodal model, and all but its text part would be lost. "
            "Choose another folder."
        )
    if not (keep_settings and (path / CONFIG).exists()):
        _announce_text_only(path, checkpoint)
    if is_gguf(path):
        recipe = Recipe(layout="gguf", unquantized=gguf_spelling(empty).float32)
        tokenizer = open_tokenizer(checkpoint)
        with claimed(_destination(path, force=True)):
            export_gguf(path, empty, checkpoint, tokenizer, recipe.apply(empty, checkpoint))
        return
    opened = open_tokenizer(checkpoint) if checkpoint.tokenizer else None
    about = _described(empty, checkpoint, opened, prevailing_dtype(checkpoint.tensors))
    names, tensors = stored_names(empty), stored_tensors(empty, Recipe().apply(empty, checkpoint))
    with claimed(path):
        saving.write_folder(path, about, names, tensors, keep_settings=keep_settings)


def _destination(dest: Source, force: bool) -> Path:
    if dest == "":
        raise ValueError("The destination is empty. Name a folder, or a .gguf or .npz file.")
    path = Path(dest).expanduser()
    if path.suffix.lower() in _NOT_FOLDERS and not path.is_dir():
        raise ValueError(
            f"{path} is not a kind of file that can be written. Name a folder, which will hold "
            "safetensors, or a file that ends in .gguf or .npz."
        )
    if not path.exists():
        return path
    is_file = path.suffix.lower() in (".gguf", ".npz")
    if not (path.is_file() if is_file else path.is_dir()):
        kind = "a regular file" if is_file else "a folder"
        raise FileExistsError(f"{path} exists and is not {kind}. Choose another name.")
    if not force and (is_file or not all(map(is_draft, path.iterdir()))):
        raise FileExistsError(f"{path} exists. Choose another name, or replace it with --force.")
    _refuse_strays(path)
    return path


def _announce_text_only(path: Path, source: Checkpoint) -> None:
    """Say what the result will lack, and refuse to write it over the only copy of that."""
    if not source.left_out:
        return
    parts = ", ".join(source.left_out)
    places = (source.path, source.path.parent) if source.path.is_file() else (source.path,)
    if path.exists() and any(place.exists() and path.samefile(place) for place in places):
        raise FileExistsError(
            f"Only the text model is written, so replacing {path} would lose its {parts}. "
            "Choose another name."
        )
    _log.warning("%s will hold the text model alone, without %s.", path, parts)


def _former_settings(folder: Path) -> set[str]:
    """The names in the config.json of a folder that is to be replaced, if that can be read."""
    try:
        settings = read_settings(folder / CONFIG)
    except (OSError, ValueError):
        return set()
    return {name for name in settings.values if name in settings}


def _refuse_strays(folder: Path) -> None:
    """A file with a name such as config.json is a model's only where there are weights."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    if preferred_weights(names):
        return
    if strays := [name for name in names if saving.is_model_part(folder / name)]:
        raise FileExistsError(
            f"{folder} holds no model to replace, and its {strays[0]} would be lost. "
            "Move that file, or choose another folder."
        )


def _described(
    model: LanguageModel,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    dtype: mx.Dtype,
    *,
    is_quantized: bool = False,
) -> Checkpoint:
    """The checkpoint with all the settings that other tools look for."""
    config = dict(model.quantized_settings() if is_quantized else model.stored_settings())
    generation = dict(checkpoint.generation_config.values)
    # transformers reads the first name from version 4.56 on, and mlx-lm the second.
    config |= {"dtype": dtype.name, "torch_dtype": dtype.name}
    if tokenizer is not None:
        ends = sorted(tokenizer.eos_token_ids)
        known = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": ends or None}
        if len(ends) == 1:
            known["eos_token_id"] = ends[0]
        config |= {name: ids for name, ids in known.items() if name not in config}
        # With a generation_config.json, transformers takes its stop tokens from there alone.
        if generation and "eos_token_id" not in generation:
            generation["eos_token_id"] = known["eos_token_id"]
    return replace(
        checkpoint,
        config=Settings(checkpoint.config.origin, config),
        generation_config=Settings(checkpoint.generation_config.origin, generation),
    )
