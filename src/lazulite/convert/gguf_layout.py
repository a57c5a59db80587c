"""What quantizing needs to know of how a GGUF file will hold a model's tensors."""

from collections.abc import Mapping

import lazulite.core as mx
from lazulite.convert.presets import Mixture
from lazulite.convert.quantization import Shapes
from lazulite.core.ops.block_types import BlockType
from lazulite.formats import Tensor
from lazulite.models import LanguageModel
from lazulite.models.spelling import Permuted
from lazulite.models.spelling.gguf import gguf_spelling


class GGUFLayout:
    """`matrices` are those of `model` that may be quantized. All keys are the model's own names."""

    def __init__(self, model: LanguageModel, matrices: Shapes) -> None:
        self._model, self._matrices, self._spelling = model, matrices, gguf_spelling(model)
        names = self._spelling.tensor_names(model)
        self._names = {name: names.get(name, name) for name in matrices}

    def types(self, mixture: str, *, is_informed: bool) -> dict[str, BlockType]:
        """The types that one of llama.cpp's presets gives the matrices."""
        keys, paths = self._spelling.write_settings(self._model), self._model.paths()
        heads, shared = (_most(keys.get(f"attention.head_count{end}", 1)) for end in ("", "_kv"))
        sizes = len(paths.blocks), heads // (shared or 1), keys.get("expert_count", 0)
        widths = {self._names[name]: shape[-1] for name, shape in self._matrices.items()}
        output = self._names.get(f"{paths.output}.weight") if self._model.generates else None
        types = Mixture(mixture, *sizes, is_informed).types(widths, output)
        return {name: types[theirs] for name, theirs in self._names.items() if theirs in types}

    def orders(self) -> dict[str, mx.array]:
        """For each matrix whose columns the file moves, the column that goes to each place."""
        orders = {}
        for rule in self._spelling.rules(self._model):
            if isinstance(rule, Permuted) and rule.columns:
                inverse = rule.inverse()
                for name, shape in self._matrices.items():
                    order = inverse.of_columns(name, in_place := mx.arange(shape[-1]))
                    if isinstance(order, mx.array) and not mx.array_equal(order, in_place):
                        orders[name] = order
        return orders

    def importance(self, entries: Mapping[str, mx.array]) -> dict[str, mx.array]:
        """An importance matrix's `entries`, with a row for each expert and the model's columns."""
        found, orders = {}, self.orders()
        for name, theirs in self._names.items():
            if (values := entries.get(theirs)) is None:
                continue
            *experts, _, width = self._matrices[name]
            if values.size != width * (experts[0] if experts else 1):
                raise ValueError(
                    f"The importance matrix is another model's: it has {values.size:,} numbers "
                    f"for {theirs}, whose shape is {self._matrices[name]}."
                )
            values = values.reshape(*experts, width)
            found[name] = values[..., mx.argsort(orders[name])] if name in orders else values
        if not found:
            raise ValueError("The importance matrix is another model's: it names no matrix here.")
        return found

    def total_bytes(self, tensors: Mapping[str, Tensor]) -> int:
        """What `tensors` take in the file, some of them widened, with any that the format adds."""
        written = self._spelling.write_tensors(self._model, tensors.items())
        return sum(tensor.nbytes for _, tensor in written)

    def copies(self, name: str) -> int:
        """How often the file holds a matrix."""
        is_doubled = self._spelling.needs_output and "lm_head" not in self._model
        return 2 if is_doubled and self._names[name] == "token_embd.weight" else 1


def _most(counts: int | list[int]) -> int:
    return max(counts) if isinstance(counts, list) else counts
