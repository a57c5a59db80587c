"""What every public op shares: its argument types, their errors, and its `stream` argument."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from lazulite._native import ArgumentError as ArgumentError
from lazulite._native import Device, DeviceType, Dtype, Stream, StreamContext, array

Scalar: TypeAlias = bool | int | float | complex
ScalarOrArray: TypeAlias = Scalar | array
Axes: TypeAlias = int | Sequence[int] | None
StreamOrDevice: TypeAlias = Stream | Device | DeviceType | None

_Function = TypeVar("_Function", bound=Callable[..., Any])

_CHECKED_KINDS = {
    array: "an array",
    array | None: "an array or None",
    Dtype: "a dtype",
    Dtype | None: "a dtype or None",
    str: "a string",
}


def _blame(function: Callable[..., Any], error: Exception, /, *args: Any, **kwargs: Any) -> None:
    """Raises an `ArgumentError` for `error` if an argument is not of its parameter's type.

    Ops take more than their annotations promise, so types are looked at only after a failure.
    """
    if type(error) not in (ValueError, AttributeError):
        return
    signature = inspect.signature(function)
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        kind = parameter.annotation
        if parameter.kind is parameter.VAR_POSITIONAL or kind not in _CHECKED_KINDS:
            continue
        if not isinstance(value, kind):
            problem = f"`{name}` should be {_CHECKED_KINDS[kind]}, not {type(value).__name__}."
            cause = error if isinstance(error, ValueError) else f"[{function.__name__}]"
            raise ArgumentError(f"{cause} {problem}") from None


def op(function: _Function) -> _Function:
    """Honour `function`'s `stream` parameter, so that its body need not pass it on."""
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    place = positional.index("stream") if "stream" in positional else None

    @functools.wraps(function)
    def on_stream(*args: Any, stream: StreamOrDevice = None, **kwargs: Any) -> Any:
        if place is not None and len(args) > place:
            stream = args[place]
        try:
            if stream is None:
                return function(*args, **kwargs)
            with StreamContext(stream):
                return function(*args, **kwargs)
        except (ValueError, AttributeError) as error:
            _blame(function, error, *args, **kwargs)
            raise

    return cast(_Function, on_stream)
