"""What every public op shares: its argument types and its `stream` argument."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from lazulite._native import Device, DeviceType, Stream, StreamContext, array

Scalar: TypeAlias = bool | int | float | complex
ScalarOrArray: TypeAlias = Scalar | array
Axes: TypeAlias = int | Sequence[int] | None
StreamOrDevice: TypeAlias = Stream | Device | DeviceType | None

_Function = TypeVar("_Function", bound=Callable[..., Any])


def op(function: _Function) -> _Function:
    """Honour `function`'s `stream` parameter, so that its body need not pass it on."""
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    place = positional.index("stream") if "stream" in positional else None

    @functools.wraps(function)
    def on_stream(*args: Any, stream: StreamOrDevice = None, **kwargs: Any) -> Any:
        if place is not None and len(args) > place:
            stream = args[place]
        if stream is None:
            return function(*args, **kwargs)
        with StreamContext(stream):
            return function(*args, **kwargs)

    return cast(_Function, on_stream)
