"""The ops by family. `ops.rows.Row` says what a row's fields mean."""

from ops.table import (
    activations,
    attention,
    binary,
    creation,
    fast,
    fft,
    images,
    indexing,
    layers,
    linalg,
    ordering,
    products,
    quantization,
    recurrences,
    reductions,
    sampling,
    serving,
    shapes,
    sparse,
    symbols,
    unary,
)

_FAMILIES = (
    unary,
    binary,
    symbols,
    activations,
    reductions,
    ordering,
    shapes,
    indexing,
    creation,
    sampling,
    products,
    sparse,
    quantization,
    fft,
    linalg,
    fast,
    recurrences,
    layers,
    images,
    attention,
    serving,
)

# The rows with a reference in NumPy.
ROWS = [row for family in _FAMILIES for row in family.ROWS if not row.pytorch]
# Those with one in PyTorch. Between them and `NOT_APPLICABLE`, they name each of the 450 checks.
MATRIX = {
    family.__name__.rpartition(".")[2]: lines
    for family in _FAMILIES
    if (lines := [each for row in family.ROWS for each in (row, *row.counterparts) if each.pytorch])
}
OPERATORS = [row for rows in MATRIX.values() for row in rows]

_EMPTY_INDEX = "An error of the internal index op for a list of no tensors; x[()] is valid here."
NOT_APPLICABLE = {
    "lift_fresh_copy": "Marks a constant for PyTorch's tracer.",
    "_functional_sym_constrain_range_for_size": "Bounds a symbolic size in torch.export.",
    "resolve_conj": "Clears PyTorch's lazy conjugation bit; arrays have none.",
    "resolve_neg": "Clears PyTorch's lazy negation bit; arrays have none.",
    "to_copy_preserve_strides": "Tests PyTorch's memory formats; strides affect no value here.",
    "where_self_out_cross_device": "Mixes tensors of two devices; arrays belong to no device.",
    "index_error_empty_indices": _EMPTY_INDEX,
    "index_put_error_all_none": _EMPTY_INDEX,
    "index_put__error_all_none": _EMPTY_INDEX,
    "scheduler_metadata_correctness": "The launch plan of a CUDA attention kernel, not a result.",
}
