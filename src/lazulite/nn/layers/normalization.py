"""Normalisation layers. Features are the last axis, and statistics are taken in float32 or more."""

import math
from collections.abc import Iterable

import lazulite.core as mx
from lazulite.core.kit.precision import narrow, widen
from lazulite.nn._checks import require_positive
from lazulite.nn.layers.base import Module


class RMSNorm(Module):
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis."""

    weight: mx.array

    def __init__(self, dims: int, eps: float = 1e-5) -> None:
        super().__init__()
        require_positive(self, eps=eps)
        self.weight = mx.ones((dims,))
        self.eps = eps

    def _extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self.weight, self.eps)


class _Standardizing(Module):
    """Brings its input to mean 0 and variance 1, then applies `weight` and `bias` if `affine`."""

    weight: mx.array
    bias: mx.array

    def __init__(self, dims: int, eps: float, affine: bool, bias: bool = True) -> None:
        super().__init__()
        require_positive(self, eps=eps)
        self.dims = dims
        self.eps = eps
        if affine:
            self.weight = mx.ones((dims,))
            if bias:
                self.bias = mx.zeros((dims,))

    def _extra_repr(self) -> str:
        return f"{self.dims}, eps={self.eps}, affine={'weight' in self}"

    def _standardize_groups(self, grouped: mx.array) -> mx.array:
        """Standardises (batch, ..., groups) over all the axes between."""
        groups_first = mx.moveaxis(grouped, -1, 1)
        rows = mx.fast.layer_norm(mx.flatten(groups_first, 2), None, None, self.eps)
        return mx.moveaxis(mx.unflatten(rows, 2, groups_first.shape[2:]), 1, -1)

    def _affine(self, x: mx.array) -> mx.array:
        return self.weight * x + self.bias if "weight" in self else x


class LayerNorm(_Standardizing):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis.

    There is no `weight` or `bias` unless `affine`, and no `bias` unless `bias`.
    """

    def __init__(
        self, dims: int, eps: float = 1e-5, affine: bool = True, bias: bool = True
    ) -> None:
        super().__init__(dims, eps, affine, bias)

    def __call__(self, x: mx.array) -> mx.array:
        return mx.fast.layer_norm(x, self.get("weight"), self.get("bias"), self.eps)


class InstanceNorm(_Standardizing):
    """Standardises each channel of each example in (batch, ..., channels) over space."""

    def __init__(self, dims: int, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__(dims, eps, affine)

    def __call__(self, x: mx.array) -> mx.array:
        if x.ndim < 3:
            raise ValueError(
                f"[InstanceNorm] The input needs at least 3 dimensions, (batch, ..., channels), "
                f"but has shape {x.shape}."
            )
        return self._affine(self._standardize_groups(x))


class GroupNorm(_Standardizing):
    """Standardises each example in (batch, ..., channels) over space and a group of channels.

    Channel c is in group `c % num_groups`. If `pytorch_compatible`, groups are runs of
    neighbouring channels instead, which weights from PyTorch need.
    """

    def __init__(
        self,
        num_groups: int,
        dims: int,
        eps: float = 1e-5,
        affine: bool = True,
        pytorch_compatible: bool = False,
    ) -> None:
        super().__init__(dims, eps, affine)
        require_positive(self, num_groups=num_groups, dims=dims)
        if dims % num_groups:
            raise ValueError(f"[GroupNorm] {dims} channels do not divide into {num_groups} groups.")
        self.num_groups = num_groups
        self.pytorch_compatible = pytorch_compatible

    def _extra_repr(self) -> str:
        return (
            f"{self.num_groups}, {super()._extra_repr()}, "
            f"pytorch_compatible={self.pytorch_compatible}"
        )

    def __call__(self, x: mx.array) -> mx.array:
        if x.ndim < 2 or x.shape[-1] % self.num_groups:
            raise ValueError(
                f"[GroupNorm] The input must be (batch, ..., channels) with channels that divide "
                f"into {self.num_groups} groups, but has shape {x.shape}."
            )
        size = x.shape[-1] // self.num_groups
        if self.pytorch_compatible:
            runs = mx.unflatten(x, -1, (self.num_groups, size))
            grouped = self._standardize_groups(runs.swapaxes(-1, -2)).swapaxes(-1, -2)
        else:
            grouped = self._standardize_groups(mx.unflatten(x, -1, (size, self.num_groups)))
        return self._affine(mx.flatten(grouped, -2))


class BatchNorm(_Standardizing):
    """Standardises each channel of a 2-, 3- or 4-dimensional input over the batch and space.

    With `track_running_stats`, training moves `running_mean` and `running_var` towards each
    batch's by the fraction `momentum`, and evaluation uses them. They are always frozen.
    """

    running_mean: mx.array
    running_var: mx.array

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, affine)
        self.num_features = num_features
        self.momentum = momentum
        self.track_running_stats = track_running_stats
        if track_running_stats:
            self.running_mean = mx.zeros((num_features,))
            self.running_var = mx.ones((num_features,))
            self.freeze(keys=self._statistics())

    def _statistics(self) -> Iterable[str]:
        return ("running_mean", "running_var")

    def _extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, "
            f"affine={'weight' in self}, track_running_stats={self.track_running_stats}"
        )

    def __call__(self, x: mx.array) -> mx.array:
        if not 2 <= x.ndim <= 4 or x.shape[-1] != self.num_features:
            raise ValueError(
                f"[BatchNorm] The input must have 2, 3 or 4 dimensions, the last of size "
                f"{self.num_features}, but has shape {x.shape}."
            )
        count = math.prod(x.shape[:-1])
        if self.training and count < 2:
            raise ValueError(
                "[BatchNorm] Training needs more than one value per channel, but the input has "
                f"shape {x.shape}. Use a larger batch, or call eval()."
            )

        wide, dtype = widen(x), x.dtype
        if self.track_running_stats and not self.training:
            mean, variance = self.running_mean, widen(self.running_var)
            dtype = mx.result_type(x, mean)
        else:
            axes = tuple(range(x.ndim - 1))
            mean = mx.mean(wide, axes)
            variance = mx.mean(mx.square(wide - mean), axes)
            if self.track_running_stats:
                unbiased = variance * (count / (count - 1))
                self.running_mean = self._blend(self.running_mean, mean, dtype)
                self.running_var = self._blend(self.running_var, unbiased, dtype)
        return self._affine(narrow((wide - mean) * mx.rsqrt(variance + self.eps), dtype))

    def _blend(self, running: mx.array, batch: mx.array, dtype: mx.Dtype) -> mx.array:
        blended = (1 - self.momentum) * widen(running) + self.momentum * mx.stop_gradient(batch)
        return narrow(blended, mx.result_type(running.dtype, dtype))
