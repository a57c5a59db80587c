"""`fast.metal_kernel`: a kernel of your own, whose signature is written for you."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import index

from lazulite import _native
from lazulite._native import DeviceType, Dtype, StreamContext, array, as_array
from lazulite.core.kit.op import ScalarOrArray, StreamOrDevice

_MATH_MODES = ("safe", "relaxed", "fast")
_BUFFER_SLOTS = 31

# In the order of their bits in native/metal/user_kernel.h.
_LAYOUT_PARTS = {"shape": "int*", "strides": "int64_t*", "ndim": "int&"}

_ATTRIBUTES = {
    "dispatch_simdgroups_per_threadgroup": "uint",
    "dispatch_threads_per_threadgroup": "uint3",
    "quadgroup_index_in_threadgroup": "uint",
    "quadgroups_per_threadgroup": "uint",
    "simdgroup_index_in_threadgroup": "uint",
    "simdgroups_per_threadgroup": "uint",
    "thread_execution_width": "uint",
    "thread_index_in_quadgroup": "uint",
    "thread_index_in_simdgroup": "uint",
    "thread_index_in_threadgroup": "uint",
    "thread_position_in_grid": "uint3",
    "thread_position_in_threadgroup": "uint3",
    "threadgroup_position_in_grid": "uint3",
    "threadgroups_per_grid": "uint3",
    "threads_per_grid": "uint3",
    "threads_per_simdgroup": "uint",
    "threads_per_threadgroup": "uint3",
}

_Template = Sequence[tuple[str, bool | int | Dtype]]


def _refuse(reason: str) -> ValueError:
    return ValueError(f"[metal_kernel] {reason}")


def _check_names(names: Sequence[str]) -> None:
    for name in names:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise _refuse(f"{name!r} cannot be a name in Metal.")
    if len(set(names)) < len(names):
        raise _refuse(f"The names {', '.join(names)} must all differ.")


def _check_count(what: str, given: Sequence[object], names: Sequence[str]) -> None:
    if len(given) != len(names):
        raise _refuse(f"Expected {len(names)} {what} ({', '.join(names)}), not {len(given)}.")


def _three_sizes(what: str, sizes: Sequence[int]) -> tuple[int, int, int]:
    if len(sizes) != 3:
        raise _refuse(f"The {what} must have three sizes, but is {tuple(sizes)}.")
    return index(sizes[0]), index(sizes[1]), index(sizes[2])


def _template_argument(name: str, value: bool | int | Dtype) -> tuple[str, str]:
    """The parameter's declaration, and its argument."""
    if isinstance(value, Dtype):
        return f"typename {name}", _native.metal_type_name(value)
    if isinstance(value, bool):
        return f"bool {name}", str(value).lower()
    if isinstance(value, int):
        return f"int {name}", str(value)
    raise _refuse(f"The template argument {name} must be a bool, an int or a Dtype: {value!r}.")


@dataclass(frozen=True)
class MetalKernel:
    """What `metal_kernel` returns. It is compiled for each set of dtypes and template arguments."""

    entry: str
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    source: str
    header: str
    ensure_row_contiguous: bool
    atomic_outputs: bool
    math_mode: str

    def __call__(
        self,
        *,
        inputs: Sequence[ScalarOrArray],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[Dtype],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        template: _Template | None = None,
        init_value: float | None = None,
        verbose: bool = False,
        stream: StreamOrDevice = None,
    ) -> list[array]:
        """Run `grid` threads, in threadgroups of at most `threadgroup`, and return the outputs.

        These are uninitialised unless `init_value` is given. `verbose` prints the whole source.
        With no `stream`, it runs on the GPU, whatever the default device is.
        """
        _check_count("inputs", inputs, self.input_names)
        _check_count("output shapes", output_shapes, self.output_names)
        _check_count("output dtypes", output_dtypes, self.output_names)
        if reason := _native.missing_gpu_reason():
            raise RuntimeError(f"[metal_kernel] No GPU is available: {reason}.")
        arrays = [as_array(each) for each in inputs]
        source = self._whole_source(arrays, output_dtypes, template or ())
        if verbose:
            print(source)
        sizes = _three_sizes("grid", grid)
        group = _three_sizes("threadgroup", threadgroup)
        with StreamContext(DeviceType.gpu if stream is None else stream):
            if _native.default_device().type != DeviceType.gpu:
                raise _refuse("A Metal kernel runs only on a stream of the GPU.")
            return _native.metal_kernel(
                source,
                f"{self.entry}_instance" if template else self.entry,
                _MATH_MODES.index(self.math_mode),
                self.ensure_row_contiguous,
                arrays,
                [self._layout_bits(name) for name in self.input_names],
                list(zip(output_shapes, output_dtypes, strict=True)),
                [] if init_value is None else [array(init_value, each) for each in output_dtypes],
                sizes,
                group,
            )

    def _mentions(self, name: str) -> bool:
        return re.search(rf"\b{name}\b", self.source) is not None

    def _layout_bits(self, name: str) -> int:
        return sum(self._mentions(f"{name}_{part}") << i for i, part in enumerate(_LAYOUT_PARTS))

    def _buffers(self, inputs: list[array], output_dtypes: Sequence[Dtype]) -> list[str]:
        buffers = []
        for name, each in zip(self.input_names, inputs, strict=True):
            kind = _native.metal_type_name(each.dtype)
            buffers.append(f"device const {kind}{'*' if each.ndim else '&'} {name}")
            for part, part_kind in _LAYOUT_PARTS.items():
                if self._mentions(f"{name}_{part}"):
                    buffers.append(f"constant {part_kind} {name}_{part}")
        for name, dtype in zip(self.output_names, output_dtypes, strict=True):
            kind = _native.metal_type_name(dtype)
            buffers.append(f"device {f'atomic<{kind}>' if self.atomic_outputs else kind}* {name}")
        if len(buffers) > _BUFFER_SLOTS:
            raise _refuse(f"It needs {len(buffers)} buffers, but Metal allows {_BUFFER_SLOTS}.")
        return [f"{buffer} [[buffer({slot})]]" for slot, buffer in enumerate(buffers)]

    def _whole_source(
        self, inputs: list[array], output_dtypes: Sequence[Dtype], template: _Template
    ) -> str:
        parameters = self._buffers(inputs, output_dtypes) + [
            f"{kind} {name} [[{name}]]"
            for name, kind in _ATTRIBUTES.items()
            if self._mentions(name)
        ]
        signature = f"kernel void {self.entry}(\n    " + ",\n    ".join(parameters) + ")"
        function = f"{signature} {{\n{self.source}\n}}"
        if template:
            _check_names([name for name, _ in template])
            declared, given = zip(*(_template_argument(*pair) for pair in template), strict=True)
            instance = f"{self.entry}<{', '.join(given)}>"
            function = (
                f"template <{', '.join(declared)}>\n{function}\n"
                f'template [[host_name("{self.entry}_instance")]] '
                f"kernel decltype({instance}) {instance};"
            )
        return f'#include "user.h"\n{self.header}\n{function}\n'


def metal_kernel(
    name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
    source: str,
    header: str = "",
    ensure_row_contiguous: bool = True,
    atomic_outputs: bool = False,
    compile_options: Mapping[str, str] | None = None,
) -> MetalKernel:
    """A GPU kernel whose body is `source`, in Metal Shading Language 3.1.

    Each input is a pointer, or a reference if it is 0-d, and each output a pointer. The body may
    also use an input's `x_shape`, `x_strides` and `x_ndim`, and Metal's thread attributes by name.
    It has no derivative: wrap it in a `custom_function` to give it one.

    Args:
        header: What comes before the kernel, such as helper functions.
        ensure_row_contiguous: Whether inputs with other strides are copied first.
        atomic_outputs: Whether the outputs are `atomic<T>`.
        compile_options: May set "math_mode" to "safe" (the default), "relaxed" or "fast".
    """
    options = dict(compile_options or {})
    math_mode = options.pop("math_mode", "safe")
    if options or math_mode not in _MATH_MODES:
        raise _refuse(f"The only option is math_mode, one of {_MATH_MODES}: {compile_options}.")
    if not output_names:
        raise _refuse("A kernel needs at least one output.")
    entry = f"custom_kernel_{name}"
    _check_names([entry, *input_names, *output_names])
    return MetalKernel(
        entry,
        tuple(input_names),
        tuple(output_names),
        source,
        header,
        ensure_row_contiguous,
        atomic_outputs,
        math_mode,
    )
