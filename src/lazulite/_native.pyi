"""The native half of the core: arrays, graph nodes, the evaluator and the kernels.

Programs use `lazulite.core`. The builders here take arrays only, place their node on the default
stream, and validate all that guards memory. Axes may be negative. Each builder's comment gives the
node's `op` and its inputs; its other arguments come back by name in `Node.attributes`.
"""

import builtins
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import TracebackType
from typing import Any, Protocol, Self, SupportsIndex, TypeAlias, TypeVar

from lazulite.core.ops.indexing import ArrayAt

_Tree = TypeVar("_Tree")
_Dims: TypeAlias = Sequence[SupportsIndex]
_Axes: TypeAlias = int | Sequence[int] | None
_On: TypeAlias = Stream | Device | DeviceType | None
_Type: TypeAlias = tuple[tuple[int, ...], Dtype]

class OutOfRangeError(IndexError, ValueError, RuntimeError):
    """An index or an axis lies outside the array."""

class ArgumentError(TypeError, ValueError):
    """An op can do nothing with an argument of this type."""

class UnsupportedError(ValueError, RuntimeError):
    """An op is not defined for these arrays."""

# Data types

class Dtype:
    """A data type. There is one object for each, so `is` compares them."""

    @property
    def size(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str:
        """NumPy's letter: "b", "u", "i", "f" or "c"."""

bool_: Dtype
uint8: Dtype
uint16: Dtype
uint32: Dtype
uint64: Dtype
int8: Dtype
int16: Dtype
int32: Dtype
int64: Dtype
float16: Dtype
bfloat16: Dtype
float32: Dtype
float64: Dtype
complex64: Dtype

def promote_types(a: Dtype, b: Dtype) -> Dtype: ...

# Devices and streams

class DeviceType(enum.Enum):
    cpu = 0
    gpu = 1

class Device:
    def __init__(self, type: DeviceType, index: int = 0) -> None: ...
    @property
    def type(self) -> DeviceType: ...

class Stream:
    @property
    def device(self) -> Device: ...

class ThreadLocalStream(Stream):
    """Stands for a different stream on each thread."""

def default_device() -> Device: ...
def set_default_device(device: Device | DeviceType) -> None: ...
def default_stream(device: Device | DeviceType) -> Stream: ...
def set_default_stream(stream: Stream) -> None: ...
def new_stream(device: Device | DeviceType) -> Stream: ...
def new_thread_local_stream(device: Device | DeviceType) -> ThreadLocalStream: ...
def is_available(device: Device | DeviceType) -> bool: ...
def synchronize(stream: _On = None) -> None: ...

class StreamContext:
    """Makes a stream, and its device, this thread's default inside a `with` block."""

    def __init__(self, s: _On) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

# Arrays

class array:
    def __init__(self, val: object, dtype: Dtype | None = None) -> None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> Dtype: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def T(self) -> array: ...
    def astype(self, dtype: Dtype, stream: _On = None) -> array: ...
    def reshape(self, *shape: SupportsIndex | _Dims, stream: _On = None) -> array: ...
    def transpose(self, *axes: SupportsIndex | _Dims, stream: _On = None) -> array: ...
    def swapaxes(self, axis1: int, axis2: int, *, stream: _On = None) -> array: ...
    def item(self) -> Any: ...
    def tolist(self) -> Any: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: object) -> array: ...
    def __setitem__(self, index: object, value: object) -> None: ...
    def __bool__(self) -> bool: ...
    def __int__(self) -> int: ...
    def __index__(self) -> int: ...
    def __float__(self) -> float: ...
    def __hash__(self) -> int: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __neg__(self) -> array: ...
    def __pos__(self) -> array: ...
    def __abs__(self) -> array: ...
    def __invert__(self) -> array: ...
    def __eq__(self, other: object) -> array: ...  # type: ignore[override]
    def __ne__(self, other: object) -> array: ...  # type: ignore[override]
    def __lt__(self, other: object) -> array: ...
    def __le__(self, other: object) -> array: ...
    def __gt__(self, other: object) -> array: ...
    def __ge__(self, other: object) -> array: ...
    def __add__(self, other: object) -> array: ...
    def __radd__(self, other: object) -> array: ...
    def __iadd__(self, other: object) -> Self: ...
    def __sub__(self, other: object) -> array: ...
    def __rsub__(self, other: object) -> array: ...
    def __isub__(self, other: object) -> Self: ...
    def __mul__(self, other: object) -> array: ...
    def __rmul__(self, other: object) -> array: ...
    def __imul__(self, other: object) -> Self: ...
    def __truediv__(self, other: object) -> array: ...
    def __rtruediv__(self, other: object) -> array: ...
    def __itruediv__(self, other: object) -> Self: ...
    def __floordiv__(self, other: object) -> array: ...
    def __rfloordiv__(self, other: object) -> array: ...
    def __ifloordiv__(self, other: object) -> Self: ...
    def __mod__(self, other: object) -> array: ...
    def __rmod__(self, other: object) -> array: ...
    def __imod__(self, other: object) -> Self: ...
    def __pow__(self, other: object) -> array: ...
    def __rpow__(self, other: object) -> array: ...
    def __ipow__(self, other: object) -> Self: ...
    def __matmul__(self, other: object) -> array: ...
    def __rmatmul__(self, other: object) -> array: ...
    def __imatmul__(self, other: object) -> Self: ...
    def __and__(self, other: object) -> array: ...
    def __rand__(self, other: object) -> array: ...
    def __iand__(self, other: object) -> Self: ...
    def __or__(self, other: object) -> array: ...
    def __ror__(self, other: object) -> array: ...
    def __ior__(self, other: object) -> Self: ...
    def __xor__(self, other: object) -> array: ...
    def __rxor__(self, other: object) -> array: ...
    def __ixor__(self, other: object) -> Self: ...
    def __lshift__(self, other: object) -> array: ...
    def __rlshift__(self, other: object) -> array: ...
    def __ilshift__(self, other: object) -> Self: ...
    def __rshift__(self, other: object) -> array: ...
    def __rrshift__(self, other: object) -> array: ...
    def __irshift__(self, other: object) -> Self: ...

    # `lazulite.core` attaches the rest when it is imported.
    def __iter__(self) -> Iterator[array]: ...
    def __contains__(self, value: object) -> bool: ...
    def __complex__(self) -> complex: ...
    def __bytes__(self) -> bytes: ...
    def __copy__(self) -> array: ...
    def __deepcopy__(self, memo: dict[int, Any]) -> array: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any: ...
    def __array_namespace__(self, api_version: str | None = None) -> Any: ...
    @property
    def at(self) -> ArrayAt: ...
    @property
    def real(self) -> array: ...
    @property
    def imag(self) -> array: ...
    @property
    def mT(self) -> array: ...
    def abs(self, *, stream: _On = None) -> array: ...
    def conj(self, *, stream: _On = None) -> array: ...
    def cos(self, *, stream: _On = None) -> array: ...
    def exp(self, *, stream: _On = None) -> array: ...
    def log(self, *, stream: _On = None) -> array: ...
    def log10(self, *, stream: _On = None) -> array: ...
    def log1p(self, *, stream: _On = None) -> array: ...
    def log2(self, *, stream: _On = None) -> array: ...
    def reciprocal(self, *, stream: _On = None) -> array: ...
    def rsqrt(self, *, stream: _On = None) -> array: ...
    def sin(self, *, stream: _On = None) -> array: ...
    def sqrt(self, *, stream: _On = None) -> array: ...
    def square(self, *, stream: _On = None) -> array: ...
    def all(self, axis: _Axes = None, keepdims: bool = False, *, stream: _On = None) -> array: ...
    def any(self, axis: _Axes = None, keepdims: bool = False, *, stream: _On = None) -> array: ...
    def logsumexp(
        self, axis: _Axes = None, keepdims: bool = False, *, stream: _On = None
    ) -> array: ...
    def max(self, axis: _Axes = None, keepdims: bool = False, *, stream: _On = None) -> array: ...
    def mean(self, axis: _Axes = None, keepdims: bool = False, *, stream: _On = None) -> array: ...
    def min(self, axis: _Axes = None, keepdims: bool = False, *, stream: _On = None) -> array: ...
    def prod(self, axis: _Axes = None, keepdims: bool = False, *, stream: _On = None) -> array: ...
    def sum(self, axis: _Axes = None, keepdims: bool = False, *, stream: _On = None) -> array: ...
    def argmax(
        self, axis: int | None = None, keepdims: bool = False, *, stream: _On = None
    ) -> array: ...
    def argmin(
        self, axis: int | None = None, keepdims: bool = False, *, stream: _On = None
    ) -> array: ...
    def std(
        self,
        axis: _Axes = None,
        keepdims: bool = False,
        ddof: int = 0,
        *,
        correction: int | None = None,
        stream: _On = None,
    ) -> array: ...
    def var(
        self,
        axis: _Axes = None,
        keepdims: bool = False,
        ddof: int = 0,
        *,
        correction: int | None = None,
        stream: _On = None,
    ) -> array: ...
    def cummax(
        self,
        axis: int | None = None,
        *,
        reverse: bool = False,
        inclusive: bool = True,
        stream: _On = None,
    ) -> array: ...
    def cummin(
        self,
        axis: int | None = None,
        *,
        reverse: bool = False,
        inclusive: bool = True,
        stream: _On = None,
    ) -> array: ...
    def cumprod(
        self,
        axis: int | None = None,
        *,
        reverse: bool = False,
        inclusive: bool = True,
        stream: _On = None,
    ) -> array: ...
    def cumsum(
        self,
        axis: int | None = None,
        *,
        reverse: bool = False,
        inclusive: bool = True,
        stream: _On = None,
    ) -> array: ...
    def logcumsumexp(
        self,
        axis: int | None = None,
        *,
        reverse: bool = False,
        inclusive: bool = True,
        stream: _On = None,
    ) -> array: ...
    def round(self, decimals: int = 0, *, stream: _On = None) -> array: ...
    def diag(self, k: int = 0, *, stream: _On = None) -> array: ...
    def diagonal(
        self, offset: int = 0, axis1: int = 0, axis2: int = 1, stream: _On = None
    ) -> array: ...
    def flatten(self, start_axis: int = 0, end_axis: int = -1, *, stream: _On = None) -> array: ...
    def moveaxis(self, source: int, destination: int, *, stream: _On = None) -> array: ...
    def squeeze(self, axis: _Axes = None, *, stream: _On = None) -> array: ...
    def split(
        self, indices_or_sections: int | Sequence[int], axis: int = 0, *, stream: _On = None
    ) -> list[array]: ...
    def view(self, dtype: Dtype, *, stream: _On = None) -> array: ...

    # `lazulite.autograd` attaches these.
    grad: array | None
    @property
    def requires_grad(self) -> bool: ...
    @property
    def is_leaf(self) -> bool: ...
    def backward(self, gradient: array | None = None, retain_graph: bool = False) -> None: ...
    def detach(self) -> array: ...
    def detach_(self) -> Self: ...
    def clear_history(self) -> Self: ...
    def zero_(self) -> Self: ...
    def fill_(self, value: complex | array) -> Self: ...
    def add_(self, other: complex | array, *, alpha: complex = 1) -> Self: ...

def as_array(value: object, like: Dtype | None = None) -> array:
    """An array as it is, or anything else converted. Scalars are weak: they adapt to `like`."""

def share(source: object, copy: bool | None = None) -> array:
    """The memory of a buffer or DLPack producer, with its dtype and strides.

    It is copied where it cannot be shared (read-only, unaligned, complex128), or always if `copy`
    is true; if `copy` is false, that is a `ValueError`.
    """

def map_file(descriptor: int, name: str) -> array:
    """A whole file as uint8. The descriptor may be closed afterwards.

    Once the file is overwritten, reading the array raises a `RuntimeError` that gives `name`.
    """

def release_pages(mapped: array) -> None:
    """Gives back the memory of a mapped file's pages. They are read again when needed."""

def rebind(handle: array, value: array) -> None:
    """Makes `handle` stand for `value`, as `+=` does, but with no regard for leaves."""

def set_advanced_indexing(
    read: Callable[[array, object], array], write: Callable[[array, object, object], array]
) -> None:
    """Handlers for indices that hold more than ints, slices, `...` and `None`.

    `write` returns the updated array, and the caller rebinds the handle.
    """

def basic_index(a: array, index: object) -> array:
    """`a[index]` for ints, slices, `...` and `None` alone."""

def eval(*args: object) -> None: ...
def async_eval(*args: object) -> None: ...

# Metal

def missing_gpu_reason() -> str | None: ...
def gpu_facts() -> dict[str, str | int]: ...
def gpu_counters() -> dict[str, int]: ...
def gpu_kernels_fingerprint() -> int: ...
def gpu_dispatches_by_kernel() -> dict[str, int]:
    """Every one of the library's own kernels, also those that have not run."""

def start_gpu_capture(path: str) -> None: ...
def stop_gpu_capture() -> None: ...
def metal_type_name(dtype: Dtype) -> str: ...
def metal_kernel(
    source: str,
    entry: str,
    math: int,
    needs_row_major: bool,
    inputs: Sequence[array],
    layout_wanted: Sequence[int],
    outputs: Sequence[tuple[Sequence[int], Dtype]],
    fills: Sequence[array],
    grid: tuple[int, int, int],
    threadgroup: tuple[int, int, int],
) -> list[array]:
    """One call of a whole kernel source; see native/metal/user_kernel.h."""

# Builders

elementwise_ops: dict[str, Callable[..., array]]
"""The public elementwise functions by name, which is also their node's `op`."""

def elementwise_table() -> dict[str, tuple[int, str]]:
    """The arity and the typing of each, as native/graph/elementwise.def spells them."""

def cast(a: array, dtype: Dtype) -> array: ...  # "cast" [a]; no node if the dtype is a's
def copy(a: array) -> array: ...  # "copy" [a]: fresh memory, fused like any elementwise op
def identity(a: array) -> array: ...  # "identity" [a]
def stop_gradient(a: array) -> array: ...  # "stop_gradient" [a]
def contiguous(a: array) -> array: ...  # "contiguous" [a]: row-major, copied only if need be
def reshape(a: array, shape: _Dims) -> array: ...  # "reshape" [a]; one size may be -1
def flatten(a: array, start_axis: int, end_axis: int) -> array: ...  # "flatten" [a]; inclusive
def unflatten(a: array, axis: int, shape: _Dims) -> array: ...  # "unflatten" [a]
def expand_dims(a: array, axes: _Dims) -> array: ...  # "expand_dims" [a]; axes of the result
def squeeze(a: array, axes: _Dims) -> array: ...  # "squeeze" [a]
def transpose(a: array, axes: _Dims) -> array: ...  # "transpose" [a]
def broadcast(a: array, shape: _Dims) -> array: ...  # "broadcast" [a]
def view(a: array, dtype: Dtype) -> array: ...  # "view" [a]: the same bytes
def as_strided(a: array, shape: _Dims, strides: _Dims, offset: int) -> array: ...  # "as_strided"
def slice(a: array, starts: _Dims, stops: _Dims, steps: _Dims) -> array:
    """ "slice" [a]. One entry an axis, read as Python reads a slice; `slice.unpack`'s huge bounds
    stand for an open end, and `builtins.slice(start, stop, step)` gives the same elements."""

def slice_update(a: array, update: array, starts: _Dims, stops: _Dims, steps: _Dims) -> array:
    """ "slice_update" [a, update]. `update` is cast to a's dtype, and broadcasts to the slice."""

def dynamic_slice(a: array, starts: array, axes: _Dims, shape: _Dims) -> array:
    """ "dynamic_slice" [a, starts]. `shape` is the whole result's."""

def dynamic_slice_update(a: array, update: array, starts: array, axes: _Dims) -> array:
    """ "dynamic_slice_update" [a, update, starts]. `update` has a's rank."""

def concatenate(arrays: Sequence[array], axis: int) -> array: ...  # "concatenate"; promotes
def arange(start: float, step: float, count: int, dtype: Dtype) -> array: ...  # "arange" []
def gather(a: array, indices: Sequence[array], axes: _Dims, position: int) -> array:
    """ "gather" [a, *indices], where `indices[i]` picks along `axes[i]`, negative from the end.

    The indices broadcast together. The result has a's other axes in their order, with the indices'
    shape put in after the first `position` of them.
    """

def scatter(
    op: str, a: array, updates: array, indices: Sequence[array], axes: _Dims, position: int
) -> array:
    """ "scatter", "scatter_add", "scatter_prod", "scatter_max" or "scatter_min"
    [a, updates, *indices]. `updates` is cast to a's dtype, and broadcasts to what `gather` would
    give. Repeated indices apply in row-major order."""

def reduce(op: str, a: array, axes: _Dims | SupportsIndex | None, keepdims: bool) -> array:
    """ "sum", "prod", "max", "min", "all" or "any" [a]; None is every axis. Sums and products of
    bool and of narrow integers are cast to 32 bits first."""

def arg_reduce(op: str, a: array, axis: int, keepdims: bool) -> array:
    """ "argmax" or "argmin" [a], as uint32."""

def scan(op: str, a: array, axis: int, reverse: bool, inclusive: bool) -> array:
    """ "cumsum", "cumprod", "cummax", "cummin" or "logcumsumexp" [a]."""

def sort(op: str, a: array, axis: int) -> array:
    """ "sort" or "argsort" [a]: stable, NaN last, indices as uint32."""

def partition(op: str, a: array, kth: int, axis: int) -> array:
    """ "partition" or "argpartition" [a]; the first is a gathered by the second."""

def softmax(a: array) -> array: ...  # "softmax" [a], over the last axis
def logsumexp(a: array) -> array: ...  # "logsumexp" [a], over the last axis, which stays as 1
def matmul(a: array, b: array) -> array:
    """ "matmul" [a, b]. The node's inputs have two axes or more, and their batches broadcast."""

def convolution(
    input: array,
    weight: array,
    stride: _Dims,
    padding_low: _Dims,
    padding_high: _Dims,
    kernel_dilation: _Dims,
    input_dilation: _Dims,
    groups: int,
    flip: bool,
) -> array:
    """ "convolution" [input (N, ..., C), weight (O, ..., C / groups)]. Padding may be negative."""

def pack_bits(codes: array, bits: int) -> array:
    """ "pack_bits" [uint8 codes (..., n)]: uint32 (..., n * bits / 32), lowest bits first.
    `bits` is from 1 to 8, and higher bits of a code are dropped."""

def unpack_bits(words: array, bits: int) -> array: ...  # "unpack_bits" [words]: the inverse
def quantized_matmul(
    x: array,
    words: array,
    scales: array,
    biases: array,
    transpose: bool,
    group_size: int,
    bits: int,
    activation_bits: int = 16,
    index: array | None = None,
) -> array:
    """ "quantized_matmul" [x, words, scales, biases]: `x @ w.T`, or `x @ w` without `transpose`.

    w is `unpack_bits(words) * scales + biases` in float32, by groups of 32, 64 or 128 along
    its last axis. All inputs have two axes or more, and batches broadcast. The result has x's dtype
    (float32 or a half type); the scales and the biases share one of those, which may be another.
    Biases of uint8 are not read, and say that the codes are small floats: nvfp4 in groups of 16,
    and otherwise E2M1 or E4M3. Their scales may be bytes, as in the MX modes.

    With `transpose`, the CPU rounds x to integers of `activation_bits` (8 or 16), with a scale for
    each group. Affine weights of 8 bits take 16 whatever is asked, and mxfp8 takes x as it is.

    With an `index` as a last input it is "gather_qmm", whose shapes are those of `gather_mm`.
    """

def block_formats() -> list[tuple[str, int, int, int]]:
    """For each of GGUF's quantized types: its name, its id, and the values and bytes of a block."""

def expand_blocks(blocks: array, type_id: int, /) -> array:
    """ "expand_blocks" [uint8 blocks (..., bytes of whole blocks)]: their float32 values."""

class Grid:
    """The values that a quantized format can hold. native/ops/grids.h has the fields."""

    def __init__(
        self,
        group: int,
        block: int,
        lowest: int,
        highest: int,
        is_uneven: bool,
        lowest_step: int,
        highest_step: int,
        has_bias: bool,
        precision: Dtype,
        /,
    ) -> None: ...

def fit_grids(weights: array, importance: array, emphasis: array, grid: Grid) -> list[array]:
    """ "fit_grids" [weights (rows, n), importance (n,), emphasis ()]: the codes, the steps, the
    bias steps, the units and the bias units with the least weighted squared error."""

def round_columns(
    weights: array, targets: array, scales: array, biases: array, shares: array, grid: Grid
) -> list[array]:
    """ "round_columns" [four of (n, rows), shares (n, n)]: the codes and the errors of `weights`,
    with each of the n rounded from its `targets` plus its `shares` of the errors before it."""

def block_matmul(
    x: array,
    blocks: array,
    type: int,
    transpose: bool,
    activation_bits: int,
    index: array | None = None,
) -> array:
    """ "block_matmul" [x, blocks]: `quantized_matmul` with w as `expand_blocks` gives it.

    The rounded x has a scale for each block. With an `index`, it is "gather_block_mm".
    """

def gather_mm(x: array, matrices: array, index: array) -> array:
    """ "gather_mm" [x (..., K), matrices (count, K, N), index (...)]: each row times its matrix.

    The leading axes of x broadcast against the index. Half matrices may meet a float32 x.
    """

def gather_mm_backward(left: array, right: array, index: array, count: int) -> array:
    """ "gather_mm_backward" [left (n, K), right (n, N), index (n,)]: (count, K, N).

    Matrix i is the sum of the outer products of the rows whose index is i.
    """

def random_bits(key: array, shape: _Dims, width: int) -> array:
    """ "random_bits" [key]: Threefry-2x32 as unsigned integers of `width` (1, 2 or 4) bytes.
    A key of shape (..., 2) gives (..., *shape)."""

def lu_factor(a: array) -> list[array]:
    """ "lu_factor" [a (..., m, n)]: packed L and U, and uint32 (..., min(m, n)) row swaps."""

def solve_triangular(a: array, b: array, upper: bool, unit_diagonal: bool) -> array:
    """ "solve_triangular" [a (..., n, n), b (..., n, k)], with equal batch shapes."""

# Fused ops take one real floating dtype, to which their builders cast. Optional inputs that are
# None are left out of the node, and `has_<name>` attributes say which are there.

def rms_norm(x: array, weight: array | None, eps: float) -> array: ...  # "rms_norm"
def layer_norm(x: array, weight: array | None, bias: array | None, eps: float) -> array: ...
def norm_backward(
    x: array, cotangent: array, weight: array | None, eps: float, centered: bool
) -> list[array]:
    """ "norm_backward": the cotangents of x and of the weight; `centered` means layer norm."""

def rope(
    x: array, positions: array, frequencies: array, dims: int, traditional: bool, scale: float
) -> array:
    """ "rope" [x (B, ..., T, D), positions, frequencies (dims / 2,)].

    Step t turns pair i by `(positions + t) * scale * frequencies[i]`. `positions` is an integer
    scalar or has shape (B,). A negative scale undoes the rotation.
    """

def attention(
    q: array,
    k: array,
    v: array,
    mask: array | None,
    sinks: array | None,
    length: array | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float = 0,
) -> array:
    """ "attention" [q (B, H, Tq, D), k (B, Hkv, Tk, D), v (B, Hkv, Tk, Dv), ...].

    `mask` is boolean or additive, and broadcasts to (B, H, Tq, Tk). `sinks` (H,) are extra logits
    with no value. `length`, an integer scalar or (B,), is how many keys count. The last query lines
    up with the last such key, for `causal` and for `window` (keys nearer than it; 0 is none).
    A `softcap` of 0 is none. A wholly masked row gives zeros.
    """

def attention_backward(
    q: array,
    k: array,
    v: array,
    cotangent: array,
    mask: array | None,
    sinks: array | None,
    length: array | None,
    scale: float,
    causal: bool,
    window: int,
    softcap: float = 0,
) -> list[array]:
    """ "attention_backward": the cotangents of q, k and v."""

def paged_attention(
    q: array,
    k: array,
    v: array,
    pages: array,
    rows: array,
    positions: array,
    sinks: array | None,
    scale: float,
    page_size: int,
    window: int,
    softcap: float = 0,
) -> array:
    """ "paged_attention" [q (T, H, D), k (Hkv, slots, D), v (Hkv, slots, Dv), ...].

    `pages` (R, P), `rows` (T,) and `positions` (T,) are int32. A `window` of 0 is none.
    `k` and `v` keep a half type beside a float32 `q`. In uint8 they are D + 4 and Dv + 4 wide,
    or `k` is D + 8 wide, with a scale and a bias after its first D - Dv codes too.
    """

def cross_entropy(logits: array, targets: array) -> array:
    """ "cross_entropy" [logits (..., V), integer targets (...)]: float32, or float64 for it."""

def cross_entropy_backward(logits: array, targets: array, cotangent: array) -> array: ...
def recurrence(
    q: array, k: array, v: array, decay: array, state: array, rate: array | None
) -> list[array]:
    """ "recurrence" [q, k (B, T, Hk, Dk), v (B, T, H, Dv), decay (B, T, H, Dk or 1), ...].

    Gives the outputs and the next `state` (B, H, Dk, Dv). With a `rate` (B, T, H) it is the delta
    rule, and without one a step adds `outer(k, v)`. All are float32, or all float64.
    """

def recurrence_backward(
    q: array,
    k: array,
    v: array,
    decay: array,
    state: array,
    cotangent: array,
    state_cotangent: array,
    rate: array | None,
) -> list[array]:
    """ "recurrence_backward": the cotangents. Those of q and k have a share for each head."""

def causal_convolution(x: array, taps: array, state: array) -> list[array]:
    """ "causal_convolution" [x (B, T, C), taps (W, C), state (B, W - 1, C)]: outputs and state."""

class HostRoutine(Protocol):
    """Python code that runs, with the GIL, when its node is evaluated."""

    def output_types(self, inputs: list[_Type]) -> Sequence[_Type]: ...
    def __call__(self, *inputs: array) -> Sequence[object]:
        """Returns a buffer or an array for each output, which is cast to the promised dtype."""

def host(routine: HostRoutine, inputs: Sequence[array]) -> list[array]: ...  # "host"
def custom(rules: object, outputs: Sequence[array], inputs: Sequence[array]) -> list[array]:
    """ "custom" [*outputs, *inputs]: `outputs` again, once `inputs` are computed too. It carries
    `rules` for the transforms, and `count`, the number of outputs."""

# Transforms

def primitives() -> list[tuple[str, bool]]:
    """The name of every primitive, and whether it is elementwise."""

class Trace:
    """Inside its `with` block, what derives from its arrays keeps its history when evaluated."""

    @property
    def shape_was_read(self) -> bool:
        """Whether the `shape`, `size`, `nbytes` or `len` of one of its arrays has been read."""

    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...
    def watch(self, a: array) -> array:
        """`a` behind a fresh "identity" node."""

    def placeholder(self, shape: _Dims, dtype: Dtype) -> array:
        """A "placeholder" with no data; evaluating what derives from it is a `ValueError`."""

def is_traced(a: array) -> bool:
    """Whether a transform or a backward pass may come to walk its history."""

def peek_shape(a: array) -> tuple[int, ...]:
    """`a.shape`, but it does not set `Trace.shape_was_read`. No size of it may reach the graph."""

def value_id(a: array) -> int:
    """Names the value behind a handle; later values have larger ids."""

class Node:
    @property
    def op(self) -> str: ...
    @property
    def inputs(self) -> list[array]: ...
    @property
    def outputs(self) -> list[array]: ...
    @property
    def input_ids(self) -> list[int]: ...
    @property
    def output_ids(self) -> list[int]: ...
    @property
    def attributes(self) -> dict[str, Any]: ...
    @property
    def stream(self) -> Stream: ...
    def with_inputs(self, inputs: Sequence[array]) -> list[array]:
        """The same op on other inputs of the same dtypes; shapes are inferred again."""

def tape(outputs: Sequence[array], sources: Sequence[array] | None = None) -> list[Node]:
    """The nodes behind `outputs`, inputs first: all, or those that derive from `sources`.

    If all of `sources` are leaves, only recorded nodes count.
    An elementwise node's inputs have one dtype (but for `where`'s condition), and broadcast.
    """

def producer(a: array) -> Node | None:
    """The node that makes `a`, with no `outputs`; None if `a` is a constant by now."""

class Plan:
    """The graph from placeholders to outputs, folded, merged and fused."""

    def __init__(self, inputs: Sequence[array], outputs: Sequence[array]) -> None: ...
    def __call__(self, inputs: Sequence[array]) -> list[array]:
        """One "compiled" node; or the graph's own nodes, for `is_traced` inputs or other shapes."""

    @property
    def captures_tracers(self) -> bool:
        """Whether it read tracked arrays or an enclosing transform's, and so serves one call."""

    @property
    def ops(self) -> list[str]:
        """The op of each step that a replay runs; a fused step joins its ops with "+"."""

def flatten_tree(tree: object, with_shapes: bool = True) -> tuple[list[array], Hashable]:
    """The arrays in nested lists, tuples and dicts, and a key for all else about the tree: its
    structure, its other leaves with their types, and each array's dtype, rank and shape."""

def rebuild_tree(template: _Tree, arrays: Sequence[array]) -> _Tree:
    """A copy of `template`, with `arrays` in the places of its own."""

def refill_tree(tree: object, arrays: Sequence[array]) -> None:
    """Puts `arrays` into the lists and dicts of `tree` itself; tuples in them are replaced."""

# Tracking. What derives from a leaf is recorded: it keeps its history until that is freed.

def is_tracked(a: array) -> bool: ...
def make_leaf(a: array, number: int) -> array:
    """`detached(a)` as a leaf that carries `number`, which is not 0."""

def leaf_number(a: array) -> int: ...  # 0 unless it is a leaf
def detached(a: array) -> array:
    """As `stop_gradient`, but with no node if `a` is computed and no transform's."""

def leaves_behind(outputs: Sequence[array]) -> list[array]:
    """A `RuntimeError` if the way to one of them has been freed."""

def free_history(outputs: Sequence[array], since: int = 0) -> None:
    """Makes ordinary nodes of the recorded ones behind `outputs`, from the id `since` on."""

def next_value_id() -> int: ...
def trace_id(a: array) -> int:
    """When the outermost active trace that `a` belongs to began, as a value's id; or 0."""

def no_grad_since() -> int: ...
def set_no_grad_since(id: int) -> int:
    """Unless `id` is 0, this thread's ops now detach inputs that are tracked, or that belong to a
    trace and are older than `id`. It returns the former setting."""

def set_leaf_updater(update: Callable[[array, array], None]) -> None:
    """`update(handle, value)` then does the rebinding for `+=` and `a[i] = v` on a leaf's value."""

# The runtime

def get_active_memory() -> int: ...
def get_peak_memory() -> int: ...
def reset_peak_memory() -> None: ...
def get_cache_memory() -> int: ...
def get_memory_limit() -> int: ...
def set_memory_limit(limit: int) -> int: ...
def set_cache_limit(limit: int) -> int: ...
def clear_cache() -> None: ...
def get_copied_bytes() -> int:
    """The bytes that updates have copied so far because their target could not be donated."""

def buffer_size(arrays: Sequence[array]) -> int: ...
def start_profile() -> None: ...
def stop_profile() -> list[tuple[str, int, float, int]]:
    """The name, calls, seconds and bytes of each kind of kernel call since the start."""

def get_num_threads() -> int: ...
def set_num_threads(count: int) -> None: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first. `LAZULITE_ISA` forces one at start-up."""

def set_instruction_set(name: str) -> None: ...
def set_fusion(enabled: builtins.bool) -> bool:
    """Switches elementwise fusion, which changes no bit, and returns the former setting."""
