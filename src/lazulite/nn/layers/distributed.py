"""Layers whose parameters are split among the processes of a group."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import lazulite.core as mx
from lazulite._native import copy
from lazulite.core.distributed import Group
from lazulite.nn._checks import require_positive
from lazulite.nn.layers.base import Module
from lazulite.nn.layers.linear import Linear
from lazulite.nn.layers.quantized import QuantizedLinear, _Packed
from lazulite.utils import tree_flatten, tree_map_with_path

_Segments: TypeAlias = int | Sequence[int] | Sequence[float]
_Rule: TypeAlias = Callable[[str, mx.array], int | tuple[int, _Segments] | None]

_SHARDINGS = ("all-to-sharded", "sharded-to-all")


@functools.lru_cache
def sum_gradients(group: Group) -> Callable[[mx.array], mx.array]:
    """The identity, with a gradient that is summed over `group`."""
    if group.size() == 1:
        return lambda x: x
    identity = mx.custom_function(mx.array)
    return identity.vjp(lambda _, cotangent, __: mx.distributed.all_sum(cotangent, group=group))


def _share(name: str, size: int, group: Group) -> int:
    if size % group.size():
        raise ValueError(
            f"[{name}] The size {size} does not divide among {group.size()} processes."
        )
    return size // group.size()


def _bounds(segments: _Segments, size: int) -> list[int]:
    """Where the segments of an axis start and end."""
    if isinstance(segments, Sequence):
        inner = [round(cut * size) if isinstance(cut, float) else cut for cut in segments]
        if [0, *inner, size] == sorted([0, *inner, size]):
            return [0, *inner, size]
    elif segments > 0 and size % segments == 0:
        return [size // segments * count for count in range(segments + 1)]
    raise ValueError(f"[shard] Cannot cut an axis of size {size} into the segments {segments}.")


def _shard(a: mx.array, axis: int, segments: _Segments, group: Group) -> mx.array:
    """This process's share of each segment, in memory of its own so that the rest can be freed."""
    pieces = []
    for start, stop in itertools.pairwise(_bounds(segments, a.shape[axis])):
        share = _share("shard", stop - start, group)
        start += share * group.rank()
        pieces.append(a[(*[slice(None)] * (axis % a.ndim), slice(start, start + share))])
    return copy(mx.concatenate(pieces, axis))


def _sharded_parameters(module: Module, rule: _Rule, group: Group) -> Any:
    def shard(path: str, parameter: mx.array) -> mx.array:
        choice = rule(path, parameter)
        if choice is None:
            return parameter
        if not isinstance(choice, int | tuple):
            raise ValueError(
                f"[shard] Expected an axis, (axis, segments) or None for {path}, not {choice!r}."
            )
        axis, segments = (choice, 1) if isinstance(choice, int) else choice
        return _shard(parameter, axis, segments, group)

    return tree_map_with_path(shard, module.parameters())


def _require_sharding(sharding: str) -> None:
    if sharding not in _SHARDINGS:
        raise ValueError(f"[shard] Expected {' or '.join(_SHARDINGS)}, but received {sharding!r}.")


def _named_rule(module: Module, sharding: str, segments: _Segments, group: Group) -> _Rule:
    _require_sharding(sharding)
    if sharding == "all-to-sharded":
        return lambda path, a: (-1 if path.endswith("bias") else max(a.ndim - 2, 0), segments)
    if isinstance(module, _Packed) or ("scales" in module and hasattr(module, "group_size")):
        # The parts of a quantized matrix differ in width, so their segments are fractions.
        is_blocks = module.scales is None
        width = module._shape()[1] if is_blocks else module.scales.shape[-1] * module.group_size
        bounds = _bounds(segments, width)
        if any(bound % (module.group_size * group.size()) for bound in bounds):
            raise ValueError(
                f"[shard] The segments {segments} of {width} inputs do not give each of "
                f"{group.size()} processes whole groups of {module.group_size}."
            )
        segments = [bound / width for bound in bounds[1:-1]]
    return lambda path, a: None if path.endswith("bias") else (-1, segments)


def shard_inplace(
    module: Module,
    sharding: str | _Rule,
    *,
    segments: _Segments = 1,
    group: Group | None = None,
) -> None:
    """Replaces the parameters of `module` with this process's shards. It adds no communication.

    Args:
        sharding: "all-to-sharded" splits the outputs, and "sharded-to-all" the inputs. A function
            of a parameter's path and value may give its axis instead, or `(axis, segments)`, or
            None to leave it whole.
        segments: The parts of a fused matrix, each of which is split on its own: how many equal
            ones there are, or where they meet, as positions or as fractions.
    """
    group = group or mx.distributed.init()
    rule = _named_rule(module, sharding, segments, group) if isinstance(sharding, str) else sharding
    module.update(_sharded_parameters(module, rule, group))


class _Sharded(Module):
    """A linear layer that holds some of its outputs' rows, or some of its inputs' columns."""

    group: Group
    _splits_outputs: bool

    def _join(self, input_dims: int, output_dims: int, group: Group | None) -> tuple[int, int]:
        """Joins the group, and returns the sizes of this process's part."""
        require_positive(self, input_dims=input_dims)
        self.group = group or mx.distributed.init()
        if self._splits_outputs:
            return input_dims, _share(type(self).__name__, output_dims, self.group)
        return _share(type(self).__name__, input_dims, self.group), output_dims

    @classmethod
    def _from(cls, layer: Module, segments: _Segments, group: Group | None) -> Self:
        shard = cls.__new__(cls)
        Module.__init__(shard)
        shard.group = group or mx.distributed.init()
        rule = _named_rule(layer, _SHARDINGS[not cls._splits_outputs], segments, shard.group)
        for name, parameter in _sharded_parameters(layer, rule, shard.group).items():
            setattr(shard, name, parameter)
        return shard.train(layer.training)

    def _sizes_repr(self, output_dims: int, input_dims: int) -> str:
        if self._splits_outputs:
            output_dims *= self.group.size()
        else:
            input_dims *= self.group.size()
        return f"input_dims={input_dims}, output_dims={output_dims}, bias={'bias' in self}"

    def _affine(self, x: mx.array, multiply: Callable[[mx.array], mx.array]) -> mx.array:
        if self._splits_outputs:
            y = multiply(sum_gradients(self.group)(x))
        else:
            y = mx.distributed.all_sum(multiply(x), group=self.group)
        return y + self.bias if "bias" in self else y


class _DenseSharded(_Sharded):
    def __init__(
        self, input_dims: int, output_dims: int, bias: bool = True, group: Group | None = None
    ) -> None:
        super().__init__()
        columns, rows = self._join(input_dims, output_dims, group)
        bound = math.sqrt(1 / input_dims)
        self.weight = mx.random.uniform(-bound, bound, (rows, columns))
        if bias and self._splits_outputs:
            self.bias = mx.random.uniform(-bound, bound, (rows,))
        elif bias:  # Every process adds it, so all must start with the same.
            self.bias = mx.zeros((rows,))

    @classmethod
    def from_linear(
        cls, linear_layer: Module, *, segments: _Segments = 1, group: Group | None = None
    ) -> Self:
        """This process's part of `linear_layer`. `shard_inplace` explains `segments`."""
        return cls._from(linear_layer, segments, group)

    def _extra_repr(self) -> str:
        return self._sizes_repr(*self.weight.shape)

    def __call__(self, x: mx.array) -> mx.array:
        return self._affine(x, lambda rows: rows @ self.weight.T)


class _QuantizedSharded(_Sharded, _Packed):
    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        group_size: int = 64,
        bits: int = 4,
        mode: str = "affine",
        group: Group | None = None,
    ) -> None:
        super().__init__()
        columns, rows = self._join(input_dims, output_dims, group)
        if bias:
            self.bias = mx.zeros((rows,))
        bound = math.sqrt(1 / input_dims)
        self._quantize(mx.random.uniform(-bound, bound, (rows, columns)), group_size, bits, mode)

    @classmethod
    def from_quantized_linear(
        cls, quantized_linear_layer: Module, *, segments: _Segments = 1, group: Group | None = None
    ) -> Self:
        """This process's part of the layer. `shard_inplace` explains `segments`."""
        layer = quantized_linear_layer
        shard = cls._from(layer, segments, group)
        shard.group_size, shard.bits, shard.mode = layer.group_size, layer.bits, layer.mode
        shard.scales, shard.biases = shard.get("scales"), shard.get("biases")
        shard._scales_promote = layer._scales_promote
        shard._activation_bits = layer._activation_bits
        return shard.freeze()

    def _statistics(self) -> tuple[str, ...]:
        return tuple(self)

    def _extra_repr(self) -> str:
        return f"{self._sizes_repr(*self._shape())}, {self._layout_repr()}"

    def __call__(self, x: mx.array) -> mx.array:
        return self._affine(x, self._multiply)


class AllToShardedLinear(_DenseSharded):
    """A `Linear` of which each process computes some outputs. The input's gradient is summed."""

    _splits_outputs = True


class ShardedToAllLinear(_DenseSharded):
    """A `Linear` of which each process holds some inputs. All get the whole output."""

    _splits_outputs = False


class QuantizedAllToShardedLinear(_QuantizedSharded):
    """`AllToShardedLinear` with a quantized matrix. Its parameters are always frozen."""

    _splits_outputs = True


class QuantizedShardedToAllLinear(_QuantizedSharded):
    """`ShardedToAllLinear` with a quantized matrix. Its parameters are always frozen."""

    _splits_outputs = False


def shard_linear(
    module: Module, sharding: str, *, segments: _Segments = 1, group: Group | None = None
) -> Module:
    """This process's part of a `Linear` or `QuantizedLinear`, as a new layer that communicates.

    The arguments are those of `shard_inplace`, but `sharding` must be one of the two names.
    """
    _require_sharding(sharding)
    splits_outputs = sharding == "all-to-sharded"
    if isinstance(module, Linear):
        dense = AllToShardedLinear if splits_outputs else ShardedToAllLinear
        return dense.from_linear(module, segments=segments, group=group)
    if isinstance(module, QuantizedLinear):
        packed = QuantizedAllToShardedLinear if splits_outputs else QuantizedShardedToAllLinear
        return packed.from_quantized_linear(module, segments=segments, group=group)
    raise ValueError(f"[shard_linear] Expected a linear layer, not {type(module).__name__}.")


def _unwrapped_parameters(module: Module) -> dict[str, Any]:
    """The parameters that no `FullyShardedModule` holds yet."""
    return module.filter_and_map(
        lambda owner, key, value: (
            not isinstance(owner, FullyShardedModule)
            and owner.valid_parameter_filter(owner, key, value)
        )
    )


class FullyShardedModule(Module):
    """Runs `module` while each process keeps only a share of each parameter's first axis.

    A call gathers the parameters, in `compute_dtype` if that is given. The gradient of a share is
    the mean over the processes, so it needs no `average_gradients`.
    """

    def __init__(
        self, module: Module, group: Group | None = None, compute_dtype: mx.Dtype | None = None
    ) -> None:
        super().__init__()
        self._group, self._compute_dtype = group or mx.distributed.init(), compute_dtype

        def shard(path: str, a: mx.array) -> mx.array:
            if not a.ndim or len(a) % self._group.size():
                raise ValueError(
                    f"[fully_shard] The first axis of {path}, of shape {a.shape}, does not divide "
                    f"among {self._group.size()} processes."
                )
            return _shard(a, 0, 1, self._group)

        self.module = module.update(tree_map_with_path(shard, _unwrapped_parameters(module)))

    def _extra_repr(self) -> str:
        return f"num_sharded_params={len(tree_flatten(_unwrapped_parameters(self.module)))}"

    def _gathered(self, shard: mx.array) -> mx.array:
        group, is_float = self._group, mx.issubdtype(shard.dtype, mx.floating)
        dtype = (is_float and self._compute_dtype) or shard.dtype

        def mean_share(shard: mx.array, cotangent: mx.array, _: mx.array) -> mx.array:
            total = mx.distributed.sum_scatter(cotangent.astype(shard.dtype), group=group)
            return total / group.size()

        gather = mx.custom_function(
            lambda shard: mx.distributed.all_gather(shard.astype(dtype), group=group)
        )
        return gather.vjp(mean_share)(shard)

    def _call_gathered(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        shards = _unwrapped_parameters(self.module)
        self.module.update(tree_map_with_path(lambda _, shard: self._gathered(shard), shards))
        try:
            return method(*args, **kwargs)
        finally:
            self.module.update(shards)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_gathered(self.module, *args, **kwargs)

    def as_linear(self, *args: Any, **kwargs: Any) -> Any:
        """The `as_linear` of a wrapped embedding."""
        return self._call_gathered(self.module.as_linear, *args, **kwargs)


def fully_shard(
    module: Module, *, group: Group | None = None, compute_dtype: mx.Dtype | None = None
) -> Module:
    """`module` in a `FullyShardedModule`; or itself, if it has nothing to share or no one to."""
    group = group or mx.distributed.init()
    if group.size() == 1 or not tree_flatten(_unwrapped_parameters(module)):
        return module
    return FullyShardedModule(module, group, compute_dtype)
