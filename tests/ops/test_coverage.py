"""The table leaves nothing out, and each op has what every op should."""

import inspect
import operator
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import lazulite.core as mx
from lazulite import _native, ops
from ops.checks import Failures, assert_same_bits
from ops.rows import Sample
from ops.spellings import spelling
from ops.table import NOT_APPLICABLE, OPERATORS, ROWS

# Public functions that are not array ops, and have tests of their own.
NOT_OPS = {
    "conversion": "asarray from_dlpack",
    "dtypes and shapes": "broadcast_shapes can_cast einsum_path isdtype issubdtype result_type",
    "devices": "clear_streams default_device default_stream device_count device_info is_available "
    "new_stream new_thread_local_stream new_thread_unsafe_stream set_default_device "
    "set_default_stream stream synchronize",
    "evaluation": "async_eval eval export_to_dot get_num_threads instruction_set instruction_sets "
    "profile set_num_threads set_quantized_activation_bits",
    "memory": "clear_cache get_active_memory get_array_buffer_size get_cache_memory "
    "get_copied_bytes get_memory_limit get_peak_memory reset_peak_memory set_cache_limit "
    "set_memory_limit set_wired_limit",
    "kernels": "fast.metal_kernel",
    "files": "load load_blocks save save_gguf save_safetensors savez savez_compressed",
    "printing": "get_printoptions printoptions set_printoptions",
    "transforms": "checkpoint compile disable_compile enable_compile grad jvp value_and_grad vjp "
    "vmap",
}
NAMESPACES = {"": mx, "fft.": mx.fft, "linalg.": mx.linalg, "fast.": mx.fast}
FUNCTION_ROWS = [row for row in ROWS if not row.name.startswith("array.")]
COMPOSITES = {name for name, value in vars(ops).items() if callable(value) and name[0] != "_"}


def public(namespaces):
    return {
        prefix + name: getattr(module, name)
        for prefix, module in namespaces.items()
        for name in getattr(module, "__all__", None) or dir(module)
        if not name.startswith("_")
    }


def is_function(value):
    return callable(value) and not inspect.isclass(value)


def test_every_public_op_has_a_row():
    functions = {name for name, value in public(NAMESPACES).items() if is_function(value)}
    in_table = {name for row in FUNCTION_ROWS for name in (row.name, *row.aliases)}
    assert functions - set(" ".join(NOT_OPS.values()).split()) == in_table


def test_every_composite_has_a_row_and_is_documented():
    assert set(re.findall(r"\bops\.(\w+)", " ".join(map(spelling, OPERATORS)))) == COMPOSITES
    page = (Path(__file__).parents[2] / "docs/operators.md").read_text(encoding="utf-8")
    assert not [name for name in COMPOSITES if not re.search(rf"`(ops\.)?{name}\b", page)]


def test_every_check_of_the_matrix_is_accounted_for_once():
    checks = Counter(check for row in OPERATORS for check in row.checks)
    checks.update(list(NOT_APPLICABLE))
    assert checks.total() == 450
    assert [check for check, count in checks.items() if count > 1] == ["arange"]
    assert len(NOT_APPLICABLE) <= 25


def test_every_public_name_has_a_docstring():
    everything = public(NAMESPACES | {"random.": mx.random, "metal.": mx.metal})
    undocumented = [
        name
        for name, value in everything.items()
        if (callable(value) or inspect.ismodule(value)) and not prose(name, value.__doc__ or "")
    ]
    assert not undocumented


def prose(name, docstring):
    """A native function's docstring opens with its signature, which does not count."""
    signature = name.rpartition(".")[2] + "("
    return [line for line in docstring.splitlines() if line and not line.startswith(signature)]


def test_every_op_runs_on_the_stream_that_it_is_given():
    stream = mx.new_stream(mx.cpu)
    # `depends` computes nothing, and takes no stream in MLX either.
    rows = [replace(r, call=None, canonical=None) for r in FUNCTION_ROWS if r.name != "depends"]
    rows += [row for row in OPERATORS if spelling(row).removeprefix("ops.") in COMPOSITES]
    with Failures() as failures:
        for row in rows:
            case = row.valid_cases[0]
            sample = Sample(row, case, row.dtypes_of(case)[0])
            with failures.of(sample):
                arrays = sample.arrays(mx)
                results = sample.run(mx, arrays, stream=stream)
                nodes = _native.tape(results)
                assert nodes or not row.pytorch, "nothing is computed"
                astray = [node.op for node in nodes if node.stream != stream]
                assert not astray, f"{astray} are on another stream"
                assert_same_bits(mx, results, sample.run(mx, arrays))


@pytest.mark.parametrize("kind", ["aliases", "methods"])
def test_other_spellings_agree(kind):
    def spellings(row):
        if kind == "aliases":
            return [operator.attrgetter(alias)(mx) for alias in row.aliases]
        members = [getattr(mx.array, name, None) for name in (row.name, *row.aliases)]
        return [each if callable(each) else each.__get__ for each in members if each]

    with Failures() as failures:
        for row in FUNCTION_ROWS:
            for other in spellings(row):
                for case in row.valid_cases[:4]:
                    sample = Sample(row, case, row.dtypes_of(case)[0])
                    with failures.of(sample):
                        arrays = sample.arrays(mx)
                        assert_same_bits(mx, sample.run(mx, arrays, other), sample.run(mx, arrays))
