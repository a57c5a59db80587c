"""From the states of a text's tokens to its embedding: the pooling, and the modules after it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import lazulite.core as mx
from lazulite import nn
from lazulite.formats import Settings
from lazulite.formats.pipeline import Step

Function: TypeAlias = Callable[[mx.array], mx.array]

# PyTorch's modules, by the last part of their names.
_ACTIVATIONS: dict[str, Function] = {
    "Identity": lambda x: x,
    "Tanh": mx.tanh,
    "Sigmoid": mx.sigmoid,
    "Softmax": lambda x: mx.softmax(x, axis=-1),
    "Softplus": nn.softplus,
    "ReLU": nn.relu,
    "LeakyReLU": nn.leaky_relu,
    "ELU": nn.elu,
    "GELU": nn.gelu,
    "SiLU": nn.silu,
    "Mish": nn.mish,
}
_ON_EMBEDDINGS = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


def pool(states: mx.array, modes: Sequence[str], first: int) -> mx.array:
    """From (texts, length, dims) to (texts, modes * dims), over the tokens from `first` on."""
    x = states[:, first:].astype(mx.float32)
    count = x.shape[1]
    places = mx.arange(first + 1, first + count + 1, dtype=mx.float32)
    ways: dict[str, Callable[[], mx.array]] = {
        "cls": lambda: x[:, 0],
        "lasttoken": lambda: x[:, -1],
        "max": lambda: x.max(1),
        "mean": lambda: x.mean(1),
        "mean_sqrt_len_tokens": lambda: x.sum(1) * count**-0.5,
        "weightedmean": lambda: (x * places[:, None]).sum(1) / places.sum(),
    }
    return mx.concatenate([ways[mode]() for mode in modes], axis=-1)


def normalized(x: mx.array) -> mx.array:
    """Each row at length 1. A row of zeros stays."""
    return x / mx.maximum(mx.sqrt(mx.square(x).sum(-1, keepdims=True)), 1e-12)


def read_activation(settings: Settings, key: str, default: str) -> Function:
    """The function of the PyTorch module whose full name is the setting `key`."""
    package, _, name = settings.text(key, f"torch.nn.{default}").rpartition(".")
    if not package.startswith("torch.") or name not in _ACTIVATIONS:
        raise settings.error(key, f"only PyTorch's {', '.join(_ACTIVATIONS)} are supported")
    return _ACTIVATIONS[name]


def build_steps(steps: Sequence[Step], dims: int) -> tuple[list[Function], int]:
    """The function of each step, and the size that embeddings of `dims` have after them."""
    functions: list[Function] = []
    for step in steps:
        if step.kind == "Dense":
            functions.append(_dense(step, dims))
            dims = step.settings.integer("out_features")
        elif step.kind == "LayerNorm":
            functions.append(_layer_norm(step, dims))
        elif step.kind == "Normalize":
            functions.append(normalized)
        step.settings.refuse_unknown({*step.settings.asked, "dropout"}, _ON_EMBEDDINGS)
    return functions, dims


def _dense(step: Step, dims: int) -> Function:
    settings = step.settings
    if settings.integer("in_features") != dims:
        raise settings.error("in_features", f"the module before it gives {dims}")
    outputs = settings.integer("out_features")
    weight = _weight(step, "linear.weight", outputs, dims)
    bias = _weight(step, "linear.bias", outputs) if settings.flag("bias", True) else 0
    activation = read_activation(settings, "activation_function", "Tanh")
    if not settings.flag("use_residual", False):
        return lambda x: activation(x @ weight.T + bias)
    skip = None if outputs == dims else _weight(step, "residual.weight", outputs, dims)
    return lambda x: activation(x @ weight.T + bias) + (x if skip is None else x @ skip.T)


def _layer_norm(step: Step, dims: int) -> Function:
    if step.settings.integer("dimension") != dims:
        raise step.settings.error("dimension", f"the module before it gives {dims}")
    weight, bias = (_weight(step, f"norm.{name}", dims) for name in ("weight", "bias"))
    return lambda x: mx.fast.layer_norm(x, weight, bias, 1e-5)


def _weight(step: Step, name: str, *shape: int) -> mx.array:
    if name not in step.weights or step.weights[name].shape != shape:
        raise ValueError(
            f"The weights beside {step.settings.origin} lack {name} of shape {shape}. "
            "Download them again."
        )
    return step.weights[name].astype(mx.float32)
