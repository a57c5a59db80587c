"""Gives mlx-lm our kernels for its recurrences.

It has Metal kernels of its own for them, and on the CPU and in training it spells them out in
plain ops. Those two functions are replaced as their modules are imported.
"""

import functools
import inspect
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any


def _gated_delta_ops(module: ModuleType, original: Callable[..., Any], **given: Any) -> Any:
    return tuple(module.mx.fast.gated_delta_update(*given.values()))


def _ssm_attn(module: ModuleType, original: Callable[..., Any], **given: Any) -> Any:
    # What it gives for padding is its own affair.
    if given["mask"] is not None or given["lengths"] is not None:
        return original(**given)
    mx, x = module.mx, given["x"]
    dt = module.compute_dt(given["dt"], given["dt_bias"], given["time_step_limit"])
    y, state = mx.fast.selective_scan(
        x, dt, -mx.exp(given["A_log"]), given["B"], given["C"], initial_state=given["state"]
    )
    return y + x * given["D"].reshape(-1, 1), state


# For each module, the function's name, its parameters, and what takes its place.
REPLACED = {
    "mlx_lm.models.gated_delta": ("gated_delta_ops", "q k v g beta state mask", _gated_delta_ops),
    "mlx_lm.models.ssm": (
        "ssm_attn",
        "x A_log B C D dt dt_bias state time_step_limit mask lengths step",
        _ssm_attn,
    ),
}


class ReplacingLoader(SourceFileLoader):
    """Leaves alone a release of mlx-lm in which the function has other parameters."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        name, parameters, replacement = REPLACED[module.__name__]
        if (original := getattr(module, name, None)) is None:
            return
        signature = inspect.signature(original)
        if list(signature.parameters) != parameters.split():
            return

        @functools.wraps(original)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return replacement(module, original, **bound.arguments)

        setattr(module, name, replaced)
