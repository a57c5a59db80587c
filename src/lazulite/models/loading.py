"""From a checkpoint to the model that it describes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Checkpoint, Quantized, Settings, Tensor
from lazulite.formats.mlx_layout import quantization_of
from lazulite.formats.rotary import to_halves, to_neighbours
from lazulite.formats.sources import Source, read_checkpoint
from lazulite.models.llama import Llama, LlamaConfig
from lazulite.nn.layers.quantized import with_packed_weight
from lazulite.utils import tree_flatten, tree_unflatten

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


def read_model(source: Source, tokenizer: Source | None = None) -> Checkpoint:
    """`read_checkpoint`, which downloads no weights for a model that could not be built."""
    return read_checkpoint(source, tokenizer, check_config=_parsed)


def build_model(checkpoint: Checkpoint, dtype: mx.Dtype | str | None = None) -> Llama:
    """The checkpoint's model, computing in `dtype` or else in the type of most of its weights.

    Weights that already have that type stay mapped from their files, and quantized ones stay so.
    """
    dtype = float_dtype(dtype)
    checkpoint, model = _checked(checkpoint)
    checkpoint = _in_halves(checkpoint, model.config)
    dtype = dtype or prevailing_dtype(checkpoint.tensors)
    layers = dict(model.named_modules())
    arrays, packed = [], []
    for name, tensor in checkpoint.tensors.items():
        if isinstance(tensor, Quantized):
            path = name.removesuffix(".weight")
            layer = with_packed_weight(layers[path], *tensor.parts, tensor.group_size, tensor.bits)
            packed.append((path, layer))
            mx.eval(tensor.parts)
        else:
            arrays.append((name, tensor.astype(dtype)))
            mx.eval(arrays[-1][1])
        # What had to be copied out of its file would otherwise be in memory twice.
        checkpoint.release()
    if packed:
        model.update_modules(tree_unflatten(packed))
    model.load_weights(arrays, strict=False)
    model.eval()
    return model


def checked(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with just its model's tensors, checked and in order."""
    return _checked(checkpoint)[0]


def normalized(checkpoint: Checkpoint) -> tuple[Checkpoint, LlamaConfig]:
    """A `checked` checkpoint that needs no `rope_traditional`, and its parsed config."""
    checkpoint, model = _checked(checkpoint)
    return _in_halves(checkpoint, model.config), model.config


def model_tensors(model: Llama) -> dict[str, Tensor]:
    """A model's parameters as the checkpoint that it came from holds them."""
    tensors: dict[str, Tensor] = dict(tree_flatten(model.parameters()))
    for path, layer in model.named_modules():
        if isinstance(layer, nn.QuantizedLinear | nn.QuantizedEmbedding):
            parts = layer.weight, layer.scales, layer.biases
            tensors[f"{path}.weight"] = Quantized(*parts, layer.group_size, layer.bits)
            del tensors[f"{path}.scales"], tensors[f"{path}.biases"]
    if model.config.stored_traditional:
        return {name: to_neighbours(name, t, model.config.head_dim) for name, t in tensors.items()}
    return tensors


def float_dtype(dtype: mx.Dtype | str | None) -> mx.Dtype | None:
    """A type that a model can compute in, given as itself or by name."""
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if isinstance(dtype, str) or not (dtype is None or dtype in _DTYPES.values()):
        raise ValueError(f"The dtype must be one of {', '.join(_DTYPES)}, not {dtype}.")
    return dtype


def prevailing_dtype(tensors: Mapping[str, Tensor]) -> mx.Dtype:
    """The type of most values; or, if most are quantized, the type of the norms."""
    # One float32 norm among bfloat16 matrices would otherwise widen every product after it.
    sizes: Counter[mx.Dtype | None] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype if isinstance(tensor, mx.array) else None] += tensor.size
    norm = tensors["model.norm.weight"]
    assert isinstance(norm, mx.array)
    return sizes.most_common(1)[0][0] or norm.dtype


def _checked(checkpoint: Checkpoint) -> tuple[Checkpoint, Llama]:
    """`checked`'s result, and the model, whose own weights are never computed."""
    settings = checkpoint.config
    config = _parsed(settings)
    # Older files keep RoPE's frequencies, which follow from the settings.
    tensors = {name: t for name, t in checkpoint.tensors.items() if not name.endswith(".inv_freq")}
    tied = settings.flag("tie_word_embeddings", _HEAD not in tensors)
    if tied and _HEAD in tensors:
        # Writers keep a shared tensor under either of its names, or under both. As in
        # transformers, two that differ are both used.
        tied = _EMBEDDING not in tensors or _are_equal(tensors[_EMBEDDING], tensors[_HEAD])
        checkpoint.release()
        if tied:
            tensors.setdefault(_EMBEDDING, tensors.pop(_HEAD))

    model = Llama(replace(config, tie_word_embeddings=tied))
    expected = dict(tree_flatten(model.parameters()))
    _check_tensors(expected, tensors, checkpoint)
    settings = replace(settings, values={**settings.values, "tie_word_embeddings": tied})
    return replace(checkpoint, config=settings, tensors={n: tensors[n] for n in expected}), model


def _in_halves(checkpoint: Checkpoint, config: LlamaConfig) -> Checkpoint:
    tensors = checkpoint.tensors
    if config.stored_traditional:
        tensors = {name: to_halves(name, t, config.head_dim) for name, t in tensors.items()}
    return replace(checkpoint, config=_untraditional(checkpoint.config), tensors=tensors)


def _parsed(settings: Settings) -> LlamaConfig:
    if settings.text("model_type") in ("mlp", "regression"):
        raise settings.error("model_type", "that is no language model. Use `lazulite predict`")
    if settings.text("model_type") not in _MODEL_TYPES:
        raise settings.error("model_type", f"only {', '.join(_MODEL_TYPES)} are supported")
    if settings.get("architectures") and "ForCausalLM" not in str(settings.get("architectures")):
        raise settings.error("architectures", "only causal language models generate text")
    quantization_of(settings)
    # Only mlx-lm knows this setting, and its Qwen 3 does not.
    traditional = settings.flag("rope_traditional", False) and settings.get("model_type") != "qwen3"
    config = LlamaConfig.from_settings(_untraditional(settings))
    return replace(config, stored_traditional=traditional)


def _untraditional(settings: Settings) -> Settings:
    values = {name: value for name, value in settings.values.items() if name != "rope_traditional"}
    return replace(settings, values=values)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return all(map(_are_equal, first.parts, second.parts))
    if isinstance(first, Quantized) or isinstance(second, Quantized):
        return False
    return bool(mx.array_equal(first, second))


def _check_tensors(
    expected: dict[str, mx.array], tensors: dict[str, Tensor], checkpoint: Checkpoint
) -> None:
    def mismatch(fault: str) -> ValueError:
        return ValueError(
            f"The weights in {checkpoint.path} do not match {checkpoint.config.origin}: {fault}. "
            "Check that all the files come from one model."
        )

    def some(names: set[str]) -> str:
        return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")

    if missing := expected.keys() - tensors.keys():
        raise mismatch(f"they lack {some(missing)}")
    if surplus := tensors.keys() - expected.keys():
        raise mismatch(f"the model has no place for {some(surplus)}")
    for name, parameter in expected.items():
        tensor = tensors[name]
        if tensor.shape != parameter.shape:
            raise mismatch(f"{name} has shape {tensor.shape}, not {parameter.shape}")
        if isinstance(tensor, mx.array) and not mx.issubdtype(tensor.dtype, mx.floating):
            raise mismatch(f"{name} holds {tensor.dtype}, not floating-point numbers")
