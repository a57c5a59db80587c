"""A dense model of which only one block is in memory at a time, and the text to run it on."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import lazulite.core as mx
from lazulite import nn
from lazulite.models import LanguageModel
from lazulite.utils import tree_flatten, tree_unflatten

FEWEST_TOKENS = 512
_WINDOW = 512


class StreamedModel:
    """`weight` gives the parameter of a name, anew each time. `release` lets go of mapped pages."""

    def __init__(
        self,
        model: LanguageModel,
        weight: Callable[[str], mx.array],
        release: Callable[[], None] = lambda: None,
    ) -> None:
        self.model, self.weight, self._release = model.fresh().eval(), weight, release
        self.paths = self.model.paths()

    @contextlib.contextmanager
    def block(self, index: int) -> Iterator[nn.Module]:
        """That block, with its weights."""
        with self._loaded(lambda name: name.startswith(f"{self.paths.blocks[index]}.")):
            yield self.model.blocks[index]

    @contextlib.contextmanager
    def ends(self) -> Iterator[LanguageModel]:
        """The model, with the weights of `embed` and `head`."""
        inside = tuple(f"{path}." for path in self.paths.blocks)
        with self._loaded(lambda name: not name.startswith(inside)):
            yield self.model

    def windows(self, tokens: Sequence[int], most: int) -> mx.array:
        """Up to `most` tokens as (windows, length), spread evenly over the text."""
        length = min(_WINDOW, self.model.context_length)
        count = min(len(tokens), most) // length
        starts = [index * len(tokens) // count for index in range(count)]
        return mx.array([list(tokens[start : start + length]) for start in starts])

    @contextlib.contextmanager
    def _loaded(self, wanted: Callable[[str], bool]) -> Iterator[None]:
        # The random weights are never computed, and so take no memory.
        blanks = [(name, a) for name, a in tree_flatten(self.model.parameters()) if wanted(name)]
        self.model.load_weights([(name, self.weight(name)) for name, _ in blanks], strict=False)
        try:
            yield
        finally:
            self.model.load_weights(blanks, strict=False)
            self._release()


class StandIn(nn.Module):
    """Takes the place of a layer, whose calls go to `call`. An embedding's go to `as_linear`."""

    def __init__(self, layer: nn.Module, call: Callable[..., mx.array]) -> None:
        super().__init__()
        self.layer, self.as_linear = layer, call

    def __call__(self, *inputs: mx.array) -> mx.array:
        return self.as_linear(*inputs)


@contextlib.contextmanager
def intercepted(
    module: nn.Module, paths: Sequence[str], call: Callable[..., mx.array]
) -> Iterator[None]:
    """Have `call(path, layer, *inputs)` compute for the layers of `module` at `paths`."""
    layers = {path: layer for path, layer in module.named_modules() if path in paths}
    stand_ins = {path: StandIn(layer, partial(call, path, layer)) for path, layer in layers.items()}
    if layers:
        module.update_modules(tree_unflatten(stand_ins))
    try:
        yield
    finally:
        if layers:
            module.update_modules(tree_unflatten(layers))
