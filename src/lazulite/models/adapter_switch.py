"""Several LoRA adapters beside one copy of a model's weights, chosen for each token of a pass."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import lazulite.core as mx
from lazulite import nn
from lazulite.formats.adapters import Adapter
from lazulite.models.base import LanguageModel
from lazulite.models.lora import LoRALinear, adapted_layers
from lazulite.utils import tree_unflatten

AdapterSource: TypeAlias = Adapter | str | os.PathLike[str]


class Selection:
    """The adapters of the pass under way, of which None is the plain model.

    If there are several `names`, `indices` says which each entry of the input's first axis has.
    """

    names: Sequence[str | None] = (None,)
    indices: mx.array | None = None

    def mixed(self, output_of: Callable[[str | None], mx.array]) -> mx.array:
        """For each token, the output under its own adapter."""
        mixed, *others = map(output_of, self.names)
        for index, output in enumerate(others, 1):
            assert self.indices is not None
            # The head sees only the first tokens, whose logits are wanted.
            is_own = self.indices[: output.shape[0]] == index
            mixed = mx.where(is_own.reshape(-1, *[1] * (output.ndim - 1)), output, mixed)
        return mixed


class AdapterSwitch:
    """Gives a `model` that shares the weights of the original, and obeys `selection`."""

    def __init__(self, model: LanguageModel, adapters: Mapping[str, AdapterSource]) -> None:
        self.model, self.selection = copy.deepcopy(model), Selection()
        variants: dict[str, dict[str | None, nn.Module]] = {}
        for name, adapter in adapters.items():
            for path, layer in adapted_layers(self.model, adapter).items():
                variants.setdefault(path, {})[name] = layer.eval()
        modules = dict(self.model.named_modules())
        switched = {
            path: SwitchedLayer(modules[path], layers, self.selection)
            for path, layers in variants.items()
        }
        self.model.update_modules(tree_unflatten(switched))


class SwitchedLayer(nn.Module):
    """A layer that gives each token the bits that its adapter alone would give it."""

    def __init__(
        self, base: nn.Module, variants: Mapping[str | None, nn.Module], selection: Selection
    ) -> None:
        super().__init__()
        self.base, self._selection = base, selection
        # A function, so that no walk of the model meets `base` again inside each variant.
        self._variant: Callable[[str | None], Any] = lambda name: variants.get(name, base)

    def __call__(self, x: mx.array, *chosen: mx.array) -> mx.array:
        products: dict[mx.Dtype, mx.array] = {}

        def output_of(name: str | None) -> mx.array:
            layer = self._variant(name)
            is_adapted = isinstance(layer, LoRALinear)
            if not is_adapted and layer is not self.base:
                return layer(x, *chosen)  # type: ignore[no-any-return]
            # All the adapters share one product with the weights.
            given = layer.widened(x) if is_adapted else x
            if given.dtype not in products:
                products[given.dtype] = self.base(given, *chosen)
            y = products[given.dtype]
            return layer.updated(y, x, *chosen) if is_adapted else y

        return self._selection.mixed(output_of)

    def as_linear(self, x: mx.array) -> mx.array:
        """For an embedding, the product of `x` with each row of the table."""
        return self._selection.mixed(lambda name: self._variant(name).as_linear(x))
