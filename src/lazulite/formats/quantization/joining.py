"""Taking a matrix's parts out of a folder's arrays, and putting the matrix in their place."""

from collections.abc import Iterable, Mapping

import lazulite.core as mx
from lazulite.formats.checkpoint import Packed, Tensor

FLOATS = (mx.float32, mx.float16, mx.bfloat16)


class Joining:
    """The `tensors` of a folder as they are joined. `origin` is where its settings came from."""

    def __init__(self, arrays: Mapping[str, mx.array], origin: str) -> None:
        self.tensors: dict[str, Tensor] = dict(arrays)
        self.stored_bytes: dict[str, int] = {}
        self._origin, self._arrays = origin, arrays
        self._places = {name: place for place, name in enumerate(arrays)}
        self._taken: list[str] = []

    def in_order(self) -> dict[str, Tensor]:
        """The tensors, with each matrix where the first of its arrays was."""
        return dict(sorted(self.tensors.items(), key=lambda item: self._places[item[0]]))

    def stems(self, ending: str) -> list[str]:
        """What comes before `ending` in each name that has it."""
        return [name.removesuffix(ending) for name in self.tensors if name.endswith(ending)]

    def dtype(self, name: str) -> mx.Dtype | None:
        """The type of an array, if it is there."""
        return tensor.dtype if isinstance(tensor := self.tensors.get(name), mx.array) else None

    def take(self, name: str, *dtypes: mx.Dtype, axes: int = 0) -> mx.array:
        """Remove an array, which must have one of the `dtypes`, values, and at least `axes`."""
        array = self.tensors.pop(name, None)
        if not isinstance(array, mx.array):
            raise self.mismatch(f"they lack {name}")
        if array.dtype not in dtypes:
            raise self.mismatch(f"{name} holds {array.dtype.name}, not {dtypes[0].name}")
        if array.ndim < axes or not array.size:
            raise self.mismatch(f"{name} has shape {array.shape}")
        self._taken.append(name)
        return array

    def optional(self, name: str, *dtypes: mx.Dtype, axes: int = 0) -> mx.array | None:
        """The same for an array that may be absent."""
        return self.take(name, *dtypes, axes=axes) if name in self.tensors else None

    def put(self, name: str, matrix: Packed) -> None:
        """Add the matrix of the arrays that were taken since the last one."""
        if name in self.tensors:
            raise self.mismatch(f"they hold {name} both quantized and not")
        self.tensors[name] = matrix
        self.stored_bytes[name] = sum(self._arrays[part].nbytes for part in self._taken)
        self._places[name] = min(self._places[part] for part in self._taken)
        self._taken.clear()

    def drop(self, endings: tuple[str, ...]) -> None:
        """Leave out the arrays whose names have one of the `endings`."""
        for name in [name for name in self.tensors if name.endswith(endings)]:
            del self.tensors[name]

    def extent(self, name: str, size: int, count: int, stated: Iterable[int]) -> int:
        """How many of a matrix's `size` rows or columns share each of its `count` scales."""
        if count == 1:
            return size
        # The last group may be short, but only the settings can say so.
        for extent in (*stated, 0 if size % count else size // count):
            if extent > 0 and -(-size // extent) == count:
                return extent
        raise self.mismatch(f"{name} has {count} scales for {size} values")

    def require(self, condition: bool, name: str) -> None:
        """Raise unless the `condition` holds, which is that the parts of `name` fit together."""
        if not condition:
            raise self.mismatch(f"the parts of {name} do not fit together")

    def mismatch(self, fault: str) -> ValueError:
        """The error for arrays that are not as the settings say."""
        return ValueError(
            f"The weights are not quantized as {self._origin} says: {fault}. "
            "Check that all the files come from one model."
        )
