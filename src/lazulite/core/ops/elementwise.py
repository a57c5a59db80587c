"""The native elementwise ops, one for each row of native/graph/elementwise.def."""

from lazulite._native import elementwise_ops

# `where` has a one-argument form too, so `searching` exports a wrapper in its place.
__all__ = [name for name in elementwise_ops if name != "where"]

globals().update(elementwise_ops)
