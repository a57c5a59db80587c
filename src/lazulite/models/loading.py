"""From a checkpoint to the model that it describes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import lazulite.core as mx
from lazulite.formats import Checkpoint, Settings
from lazulite.models.llama import Llama, LlamaConfig
from lazulite.utils import tree_flatten

_ARCHITECTURES: dict[str, Callable[[Settings], LlamaConfig]] = {"llama": LlamaConfig.from_settings}
_DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


def build_model(checkpoint: Checkpoint, dtype: mx.Dtype | str | None = None) -> Llama:
    """The checkpoint's model, computing in `dtype` or else in the type of most of its weights.

    Weights that already have that type stay mapped from their files.
    """
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if isinstance(dtype, str) or not (dtype is None or dtype in _DTYPES.values()):
        raise ValueError(f"The dtype must be one of {', '.join(_DTYPES)}, not {dtype}.")

    config = _read_config(checkpoint.config)
    # Older files keep RoPE's frequencies, which follow from the settings.
    tensors = {name: t for name, t in checkpoint.tensors.items() if not name.endswith(".inv_freq")}
    if "tie_word_embeddings" not in checkpoint.config:
        config = replace(config, tie_word_embeddings=_HEAD not in tensors)
    if config.tie_word_embeddings and _HEAD in tensors:
        # Writers keep a shared tensor under either of its names, or under both.
        tensors.setdefault(_EMBEDDING, tensors.pop(_HEAD))

    model = Llama(config)
    _check_tensors(model, tensors, checkpoint)
    if dtype is None:
        dtype = _prevailing_dtype(tensors)
    model.load_weights([(name, tensor.astype(dtype)) for name, tensor in tensors.items()])
    model.eval()
    mx.eval(model.parameters())
    return model


def _read_config(config: Settings) -> LlamaConfig:
    read = _ARCHITECTURES.get(config.text("model_type"))
    if read is None:
        raise config.error("model_type", f"only {', '.join(_ARCHITECTURES)} is supported")
    if config.get("architectures") and "ForCausalLM" not in str(config.get("architectures")):
        raise config.error("architectures", "only causal language models generate text")
    for name in ("quantization", "quantization_config"):
        if config.get(name):
            raise config.error(name, "quantized weights are not supported")
    return read(config)


def _check_tensors(model: Llama, tensors: dict[str, mx.array], checkpoint: Checkpoint) -> None:
    def mismatch(fault: str) -> ValueError:
        return ValueError(
            f"The weights in {checkpoint.path} do not match {checkpoint.config.origin}: {fault}. "
            "Check that all the files come from one model."
        )

    def some(names: set[str]) -> str:
        return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")

    expected = dict(tree_flatten(model.parameters()))
    if missing := expected.keys() - tensors.keys():
        raise mismatch(f"they lack {some(missing)}")
    if surplus := tensors.keys() - expected.keys():
        raise mismatch(f"the model has no place for {some(surplus)}")
    for name, parameter in expected.items():
        tensor = tensors[name]
        if tensor.shape != parameter.shape:
            raise mismatch(f"{name} has shape {tensor.shape}, not {parameter.shape}")
        if not mx.issubdtype(tensor.dtype, mx.floating):
            raise mismatch(f"{name} holds {tensor.dtype}, not floating-point numbers")


def _prevailing_dtype(tensors: dict[str, mx.array]) -> mx.Dtype:
    # One float32 norm among bfloat16 matrices would otherwise widen every product after it.
    sizes: Counter[mx.Dtype] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.size
    return sizes.most_common(1)[0][0]
