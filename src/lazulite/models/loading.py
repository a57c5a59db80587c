"""Loading flows one way: from a source to its settings, to an empty model, to that model's tensors.

`read_model` takes those steps and computes no weights. `load_weights` then fills the model.
"""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Blocks, Checkpoint, Packed, Quantized, Settings, Tensor, expanded
from lazulite.formats.quantization import reader_for
from lazulite.formats.sources import Source, locate_model, read_weights, with_tokenizer
from lazulite.models import encoder
from lazulite.models.base import LanguageModel
from lazulite.models.file_order import in_model_order, keep_file_order
from lazulite.models.fitting import checked_tensors, with_tying, with_tying_settled
from lazulite.models.packed_layers import (
    PLAIN,
    AdjustedLinear,
    can_pack,
    held_matrix,
    matrix_arrays,
    packed_layer,
)
from lazulite.models.registry import (
    DEFAULT_TYPE,
    Family,
    family_of,
    family_tokenizer,
    gguf_spelling_of,
    registered,
    run_model_code,
    wrapper_of,
)
from lazulite.models.spelling import Tensors, read_by, written_by
from lazulite.models.spelling.gguf import GGUFSpelling
from lazulite.models.spelling.multimodal import other_parts, text_part
from lazulite.utils import tree_flatten, tree_unflatten

ModelCode: TypeAlias = str | os.PathLike[str] | None

_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}

_log = logging.getLogger(__name__)


def read_model(
    source: Source,
    tokenizer: Source | None = None,
    model_code: ModelCode = None,
    *,
    generates: bool = True,
    reads_tokenizer: bool = True,
) -> tuple[LanguageModel, Checkpoint]:
    """A model whose weights are not loaded yet, and a checkpoint of exactly its parameters.

    No weights are downloaded for a model that could not be built. Unless it is one that
    `generates`, it may be an encoder or an embedding model too.
    """
    own = run_model_code(model_code)
    stored = read_weights(locate_model(source, partial(_require_support, own, generates)))
    # The settings come first, so that a model that cannot run is not blamed on its tokenizer.
    checkpoint, gguf = _described(stored, own)
    family, is_bare = family_of(checkpoint.config, own), encoder.is_bare_decoder(checkpoint)
    if generates:
        encoder.require_generator(family, source, is_bare)
    elif is_bare and family.generates:
        checkpoint = encoder.with_unused_head(checkpoint)
    if reads_tokenizer:
        checkpoint = _with_tokenizer_of(with_tokenizer(stored, tokenizer), checkpoint)
    # GGUF's metadata holds the whole vocabulary, whose memory the model can use again.
    del stored
    return _built(checkpoint, gguf, own)


def load_weights(
    model: LanguageModel, checkpoint: Checkpoint, dtype: mx.Dtype | str | None = None
) -> LanguageModel:
    """Fill the model of `read_model`, to compute in `dtype` or else in that of most weights.

    Weights that already have that type stay mapped from their files, and quantized ones stay so.
    It empties `checkpoint.tensors`, which would keep alive whatever was stacked or cut on the way.
    """
    # In float32, a product widens a half matrix as it reads it. GGUF files have some among blocks.
    keeps_halves = dtype is None and any(isinstance(t, Blocks) for t in checkpoint.tensors.values())
    dtype = float_dtype(dtype) or prevailing_dtype(checkpoint.tensors)
    tensors = keep_file_order(model, checkpoint.tensors)
    checkpoint.tensors.clear()
    layers, tables = dict(model.named_modules()), _tables(model)
    arrays, packed, grown = [], [], []
    for name in list(tensors):
        tensor, (path, _, kind) = tensors.pop(name), name.rpartition(".")
        layer = layers.get(path) if kind == "weight" else None
        twin = None
        if isinstance(tensor, Packed) and can_pack(layer):
            twin = packed_layer(layers[path], tensor, may_adjust=path not in tables)
            grown += [tensor.type_name] if twin is None else []
        if twin is not None:
            packed.append((path, twin))
            mx.eval(matrix_arrays(twin))
        else:
            own = mx.float32 if name.endswith(model.float32_weights) else dtype
            if keeps_halves and type(layer) in PLAIN and isinstance(tensor, mx.array):
                own = min(own, tensor.dtype, key=lambda each: each.size)
            arrays.append((name, expanded(tensor, own)))
            mx.eval(arrays[-1][1])
        # What had to be copied out of its file would otherwise be in memory twice.
        checkpoint.release()
    if grown:
        _log.warning(
            "%d matrices of %s were expanded to %s, since no kernel multiplies by their layout. "
            "--quantize q8 would take less memory.",
            *(len(grown), grown[0], dtype.name),
        )
    if packed:
        model.update_modules(tree_unflatten(packed))
    model.load_weights(arrays, strict=False)
    return model.eval()


def build_model(checkpoint: Checkpoint, dtype: mx.Dtype | str | None = None) -> LanguageModel:
    """The model of a checkpoint in any layout, with its weights loaded."""
    return load_weights(*_built(*_described(checkpoint, ()), ()), dtype)


def new_model(settings: Settings, model_code: ModelCode = None) -> LanguageModel:
    """The model that `settings` describe, with random weights."""
    return family_of(settings, run_model_code(model_code)).build(settings)


def default_settings(**sizes: object) -> dict[str, object]:
    """The config.json of a new model of the usual architecture, with these `sizes`."""
    about = {"architectures": ["LlamaForCausalLM"], "model_type": DEFAULT_TYPE}
    return {**about, "hidden_act": "silu", **sizes}


def checkpoint_of(model: LanguageModel, source: Checkpoint) -> tuple[LanguageModel, Checkpoint]:
    """What `read_model` would give for the settings of `source` and the weights of `model`."""
    own = [type(model)] if model.model_types and not model.is_built_in() else []
    about = _described(source, own)[0]
    settings = about.config
    if model.tied_weights:
        paths = model.paths()
        settings = with_tying(settings, paths.output == paths.embedding)
    held = replace(about, config=settings, tensors=model_tensors(model), layout="model", sources=())
    return _built(_with_tokenizer_of(source, held), None, own)


def described(stored: Checkpoint) -> Checkpoint:
    """A folder's checkpoint with the settings and names of transformers, even if it cannot run."""
    if stored.layout == "consolidated" and registered(
        stored.config.text("model_type", DEFAULT_TYPE)
    ):
        return _described(stored, ())[0]
    return stored


def translated(stored: Checkpoint) -> Checkpoint:
    """`described`, for a GGUF file too. Its model must be one that can run."""
    if stored.layout != "gguf":
        return described(stored)
    return _built(*_described(stored, ()), ())[1]


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """A model's parameters in the order of a folder's rows, with each quantized matrix as one."""
    tensors: dict[str, Tensor] = dict(tree_flatten(model.parameters()))
    # Layers come before those inside them.
    for path, layer in model.named_modules():
        matrix, name = held_matrix(layer), f"{path}.weight"
        if matrix is not None and (name in tensors or isinstance(layer, AdjustedLinear)):
            for part in matrix_arrays(layer).keys() - {"weight"}:
                del tensors[f"{path}.{part}"]
            tensors[name] = matrix
    return in_model_order(model, tensors)


def stored_tensors(model: LanguageModel, tensors: Tensors) -> Tensors:
    """The tensors of `model`, one at a time, as a folder has them."""
    return written_by(model.spelling(), tensors)


def stored_names(model: LanguageModel) -> list[str]:
    """Every name that `stored_tensors` may give. Quantized matrices may keep the model's own."""
    dense = tree_flatten(model.parameters())
    # Only the types of these stand-ins matter.
    packed = [(name, Quantized(t, t, t, 1, 32) if t.ndim > 1 else t) for name, t in dense]
    names = (name for tensors in (dense, packed) for name, _ in stored_tensors(model, tensors))
    return list(dict.fromkeys(names))


def float_dtype(dtype: mx.Dtype | str | None) -> mx.Dtype | None:
    """A type that a model can compute in, given as itself or by name."""
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if isinstance(dtype, str) or not (dtype is None or dtype in _DTYPES.values()):
        raise ValueError(f"The dtype must be one of {', '.join(_DTYPES)}, not {dtype}.")
    return dtype


def prevailing_dtype(tensors: Mapping[str, Tensor]) -> mx.Dtype:
    """The type of most values; or, if most are quantized, the type of most norms."""
    # One float32 norm among bfloat16 matrices would otherwise widen every product after it.
    sizes: Counter[mx.Dtype | None] = Counter()
    vectors: Counter[mx.Dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype if isinstance(tensor, mx.array) else None] += tensor.size
        if isinstance(tensor, mx.array) and tensor.ndim == 1:
            vectors[tensor.dtype] += 1
    usual = max(sizes, key=sizes.__getitem__, default=None)
    return usual or max(vectors, key=vectors.__getitem__, default=mx.float32)


def _text_settings(settings: Settings, own: Sequence[Family] = ()) -> Settings:
    """The settings of a multimodal model's text part, or else `settings` themselves."""
    model_type = settings.get("model_type")
    wrapper = wrapper_of(model_type, own) if isinstance(model_type, str) else None
    return settings if wrapper is None else wrapper.text_settings(settings)


def built_config(settings: Settings) -> dict[str, Any]:
    """The config of a model that can run, or of its text part, under the usual names.

    A family may have defaults for its sizes, or names of its own.
    """
    try:
        return dict(vars(new_model(_text_settings(settings)).config))
    except ValueError:
        return {}


def _require_support(own: Sequence[Family], generates: bool, settings: Settings) -> None:
    """Given what is known of a model before its weights are downloaded."""
    if "general.architecture" in settings:
        gguf_spelling_of(settings, own)
    else:
        text = _text_settings(settings, own)
        family = family_of(text, own)
        if generates:
            encoder.require_generator(family, f"The model in {settings.origin}")
        family.build(text if generates else encoder.whole_model_settings(text))
        reader_for(settings)


def _built(
    checkpoint: Checkpoint, gguf: GGUFSpelling | None, own: Sequence[Family]
) -> tuple[LanguageModel, Checkpoint]:
    """From the result of `_described` to that of `read_model`."""
    family = family_of(checkpoint.config, own)
    if checkpoint.layout == "transformers" and family.tied_weights:
        usual = {f"{alias}.weight": f"{path}.weight" for alias, path in family.tied_aliases.items()}
        output, embedding = (f"{path}.weight" for path in family.tied_weights)
        checkpoint = with_tying_settled(checkpoint, output, embedding, usual)
    model = family.build(checkpoint.config)

    tensors: Tensors = checkpoint.tensors.items()
    if gguf is not None:
        tensors = gguf.read_tensors(model, checkpoint).items()
    elif checkpoint.layout != "model":
        tensors = read_by([*model.other_spellings(), *model.spelling()], tensors)
    return model, replace(
        checkpoint, tensors=checked_tensors(model, tensors, checkpoint), layout="model"
    )


def _described(stored: Checkpoint, own: Sequence[Family]) -> tuple[Checkpoint, GGUFSpelling | None]:
    """The checkpoint with the settings of a config.json, and what reads it if it is GGUF."""
    if stored.layout == "gguf":
        gguf = gguf_spelling_of(stored.config, own)
        return replace(stored, config=gguf.config_of(stored)), gguf
    if stored.layout == "consolidated":
        model_type = stored.config.text("model_type", DEFAULT_TYPE)
        family = family_of(Settings(stored.config.origin, {"model_type": model_type}), own)
        stored = replace(family.from_consolidated(stored), layout="transformers")
    return _text_model(stored, own), None


def _text_model(stored: Checkpoint, own: Sequence[Family]) -> Checkpoint:
    """The checkpoint without what a multimodal model has beside its text model."""
    config = _text_settings(stored.config, own)
    # transformers saves some text models under the names that they have in their wrappers.
    if config is stored.config and not family_of(config, own).wrappers:
        return stored
    tensors = text_part(stored.tensors, stored.path)
    left_out = stored.left_out or other_parts(stored.tensors)
    return replace(stored, config=config, tensors=tensors, left_out=left_out)


def _with_tokenizer_of(source: Checkpoint, checkpoint: Checkpoint) -> Checkpoint:
    """Its family's rules become its own settings, since the next model may be of another."""
    return replace(checkpoint, tokenizer=source.tokenizer and family_tokenizer(source.tokenizer))


def _tables(model: LanguageModel) -> tuple[str | None, ...]:
    """The layers at the model's two ends, which are found by the shape of their `weight`."""
    paths = model.paths()
    return paths.embedding, paths.output
