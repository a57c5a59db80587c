"""The kernels with which conversion searches for scales, and rounds with feedback."""

from lazulite._native import Grid, fit_grids, round_columns

__all__ = ["Grid", "fit_grids", "round_columns"]
