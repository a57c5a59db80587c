"""Differentiation in both modes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from lazulite import _native as native
from lazulite._native import Trace, array, rebuild_tree
from lazulite.core.kit.op import StreamOrDevice, op
from lazulite.core.transforms.building import convert, fresh_handle, zeros_like
from lazulite.core.transforms.claims import Claim
from lazulite.core.transforms.functions import arrays_of, wraps
from lazulite.core.transforms.loans import Loan, lent_in_place
from lazulite.core.transforms.registry import Tangents
from lazulite.core.transforms.walks import backward, differentiable_steps, forward

P = ParamSpec("P")
R = TypeVar("R")

# From this place on, an op's integer inputs are no quantities.
_FIRST_DISCRETE_INPUT = {
    **dict.fromkeys(("gather", "dynamic_slice", "cross_entropy", "quantized_matmul"), 1),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_prod", "scatter_max", "scatter_min"), 2),
    **dict.fromkeys(("block_matmul", "gather_qmm", "gather_block_mm"), 1),
    **dict.fromkeys(("dynamic_slice_update", "gather_mm"), 2),
}


class NoDerivativeError(ValueError, RuntimeError):
    """MLX raises the first base for indices, and the second for packed weights."""


def grad(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] | None = None,
    argnames: str | Sequence[str] = (),
) -> Callable[P, Any]:
    """Return a function that computes the gradient of `fun`, which returns a scalar array.

    `argnums` and `argnames` choose the positional and keyword arguments to differentiate; the
    default is the first positional one. Each is an array or a tree of arrays, and its gradient has
    the same structure. Several positions give a tuple, in the order of the arguments. With
    `argnames` the result is a pair: the positional gradients, and a dict of the named ones.
    """
    positions, names = _chosen_arguments("grad", argnums, argnames)

    @wraps("grad", fun)
    def gradient(*args: P.args, **kwargs: P.kwargs) -> Any:
        return _differentiate("grad", fun, positions, names, args, kwargs)[1]

    return gradient


def value_and_grad(
    fun: Callable[P, R],
    argnums: int | Sequence[int] | None = None,
    argnames: str | Sequence[str] = (),
) -> Callable[P, tuple[R, Any]]:
    """Return a function that computes the result of `fun` and its gradient, as `grad` does.

    `fun` may also return a tuple: the scalar to differentiate, and then anything else.
    """
    positions, names = _chosen_arguments("value_and_grad", argnums, argnames)

    @wraps("value_and_grad", fun)
    def value_and_gradient(*args: P.args, **kwargs: P.kwargs) -> tuple[R, Any]:
        return _differentiate("value_and_grad", fun, positions, names, args, kwargs)

    return value_and_gradient


def vjp(
    fun: Callable[..., Any], primals: Sequence[array], cotangents: Sequence[array]
) -> tuple[list[array], list[array]]:
    """Return the outputs of `fun(*primals)`, and the product of `cotangents` with its Jacobian.

    `fun` returns an array or a sequence of them, and there is a cotangent for each. Those of
    outputs that come straight from `stop_gradient` may all be left out.
    """
    _require_arrays("vjp", primals=primals, cotangents=cotangents)
    with Claim(), Trace() as trace:
        sources = [trace.watch(primal) for primal in primals]
        outputs = _listed_outputs("vjp", fun(*map(fresh_handle, sources)))
        seeded = outputs
        if len(cotangents) < len(outputs):
            seeded = [output for output in outputs if not _is_stopped(output)]
        seeds = _matched("vjp", "cotangent", cotangents, "output", seeded)
        _require_a_derivative("vjp", outputs, sources)
        return outputs, _concrete(backward(seeded, seeds, sources), sources)


def jvp(
    fun: Callable[..., Any], primals: Sequence[array], tangents: Sequence[array]
) -> tuple[list[array], list[array]]:
    """Return the outputs of `fun(*primals)`, and the product of its Jacobian with `tangents`.

    `fun` returns an array or a sequence of them, and there is a tangent for each primal.
    """
    _require_arrays("jvp", primals=primals, tangents=tangents)
    seeds = _matched("jvp", "tangent", tangents, "primal", primals)
    with Claim(), Trace() as trace:
        sources = [trace.watch(primal) for primal in primals]
        outputs = _listed_outputs("jvp", fun(*map(fresh_handle, sources)))
        _require_a_derivative("jvp", outputs, sources)
        return outputs, _concrete(forward(outputs, sources, seeds), outputs)


@op
def stop_gradient(a: array, /, *, stream: StreamOrDevice = None) -> array:
    """Return `a` as a constant: no derivative passes through the result."""
    return native.stop_gradient(a)


def _chosen_arguments(
    name: str, argnums: int | Sequence[int] | None, argnames: str | Sequence[str]
) -> tuple[list[int], list[str]]:
    names = [argnames] if isinstance(argnames, str) else list(dict.fromkeys(argnames))
    if argnums is None:
        argnums = [] if names else [0]
    numbers: list[Any] = list(argnums) if isinstance(argnums, list | tuple | range) else [argnums]
    if not all(hasattr(number, "__index__") for number in numbers):
        raise TypeError(f"[{name}] argnums must be an int or several, but is {argnums!r}.")
    if not all(isinstance(keyword, str) for keyword in names):
        raise TypeError(f"[{name}] argnames must be a string or several, but is {argnames!r}.")
    positions = sorted(map(operator.index, numbers))
    if not positions and not names:
        raise ValueError(f"[{name}] argnums and argnames choose no argument to differentiate.")
    if len(set(positions)) < len(positions) or min(positions, default=0) < 0:
        raise ValueError(f"[{name}] argnums must be distinct and not negative, but are {argnums}.")
    return positions, names


def _differentiate(
    name: str,
    fun: Callable[..., R],
    positions: list[int],
    names: list[str],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[R, Any]:
    if positions and positions[-1] >= len(args):
        raise ValueError(
            f"[{name}] Cannot differentiate argument {positions[-1]} in a call with "
            f"{len(args)} positional arguments."
        )
    for keyword in names:
        if keyword not in kwargs:
            raise ValueError(
                f"[{name}] Cannot differentiate {keyword!r} in a call with the keyword "
                f"arguments {list(kwargs)}."
            )
    # A module is lent in place. Its claim comes first, so that no other thread's arrays are in it.
    lent = [*(args[position] for position in positions), *(kwargs[keyword] for keyword in names)]
    with Claim(*lent_in_place(lent)), Trace() as trace:
        loan = Loan(name, trace.watch)
        try:
            arguments, chosen = list(args), []
            for position in positions:
                arguments[position] = loan.lend(args[position])
                chosen.append(arguments[position])
            for keyword in names:
                kwargs[keyword] = loan.lend(kwargs[keyword])
                chosen.append(kwargs[keyword])
            # The function may update its handles in place.
            sources = list(map(fresh_handle, arrays_of(chosen)))
            if not sources:
                raise ValueError(f"[{name}] The arguments to differentiate hold no arrays.")
            template = rebuild_tree(chosen, sources)
            result = fun(*arguments, **kwargs)
        finally:
            loan.settle()
        loss = _scalar_loss(name, result)
        _require_a_derivative(name, [loss], sources)
        cotangents = backward([loss], [array(1, loss.dtype)], sources)

    gradients = rebuild_tree(template, _concrete(cotangents, sources))
    count = len(positions)
    positional = gradients[0] if count == 1 else tuple(gradients[:count]) or None
    if names:
        return result, (positional, dict(zip(names, gradients[count:], strict=True)))
    return result, positional


def _scalar_loss(name: str, result: object) -> array:
    if name == "value_and_grad" and isinstance(result, tuple) and result:
        result = result[0]
    if not isinstance(result, array):
        raise ValueError(
            f"[{name}] The function must return a scalar array, but returned "
            f"{type(result).__name__}. With `value_and_grad` it may return a tuple that starts "
            "with one."
        )
    if result.ndim:
        raise ValueError(
            f"[{name}] The function must return a scalar, but returned shape {result.shape}. "
            "Reduce it with `sum` or `mean`, or use `vjp`."
        )
    return result


def _require_a_derivative(name: str, outputs: list[array], sources: list[array]) -> None:
    """Indices and packed weights get zeros beside real arguments. Alone, they are a mistake."""
    if any(source.dtype.kind in "fc" for source in sources):
        return
    for node, _, _, needed, _ in differentiable_steps(
        native.tape(outputs, sources), set(map(native.value_id, sources))
    ):
        if any(needed[_FIRST_DISCRETE_INPUT.get(node.op, len(needed)) :]):
            raise NoDerivativeError(
                f"[{name}] Cannot differentiate `{node.op}` with respect to indices or packed "
                "weights. Choose a floating-point argument, or use `stop_gradient`."
            )


def _concrete(derivatives: Tangents, primals: Sequence[array]) -> list[array]:
    """Arrays in place of symbolic zeros, each behind a handle of its own."""
    return [
        zeros_like(primal) if derivative is None else fresh_handle(derivative)
        for derivative, primal in zip(derivatives, primals, strict=True)
    ]


def _is_array_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(a, array) for a in value)


def _require_arrays(name: str, **arguments: object) -> None:
    for parameter, value in arguments.items():
        if not _is_array_list(value):
            raise TypeError(f"[{name}] {parameter} must be a list or tuple of arrays only.")


def _listed_outputs(name: str, result: Any) -> list[array]:
    if isinstance(result, array):
        return [result]
    if not _is_array_list(result):
        raise ValueError(f"[{name}] The function must return an array, or a list or tuple of them.")
    return list(result)


def _is_stopped(output: array) -> bool:
    node = native.producer(output)
    return node is not None and node.op == "stop_gradient"


def _matched(
    name: str, kind: str, seeds: Sequence[array], role: str, values: Sequence[array]
) -> list[array]:
    """Check that there is a seed of the right shape for each value, and give it the dtype."""
    if len(seeds) != len(values):
        raise ValueError(
            f"[{name}] Expected a {kind} for each of {len(values)} {role}s, "
            f"but received {len(seeds)}."
        )
    for i, (seed, value) in enumerate(zip(seeds, values, strict=True)):
        if seed.shape != value.shape:
            raise ValueError(
                f"[{name}] The {kind} of {role} {i} must have shape {value.shape}, "
                f"but has {seed.shape}."
            )
    return [convert(fresh_handle(a), b.dtype) for a, b in zip(seeds, values, strict=True)]
