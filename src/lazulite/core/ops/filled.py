"""Key buffers that know how far they are filled, where a compiled step cannot slice them."""

import weakref

from lazulite._native import array

# By identity, since `==` on arrays compares their elements.
_lengths: dict[int, array] = {}


def filled_to(keys: array, length: array) -> array:
    """A new handle for `keys`, of which attention reads the first `length` by default."""
    handle = keys[...]
    _lengths[id(handle)] = length
    weakref.finalize(handle, _lengths.pop, id(handle))
    return handle


def filled_length(keys: array) -> array | None:
    """The length that `filled_to` gave this handle, if any."""
    return _lengths.get(id(keys))
