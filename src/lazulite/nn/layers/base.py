"""`Module`, the base class of layers and models."""

import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeAlias

import lazulite.core as mx
from lazulite.core.transforms.assumptions import assume
from lazulite.core.transforms.claims import Claim
from lazulite.utils import children, tree_flatten, tree_map_with_path

_Filter: TypeAlias = Callable[["Module", str, Any], bool]
_Keys: TypeAlias = str | Iterable[str] | None
_Weights: TypeAlias = Iterable[tuple[str, mx.array]] | Mapping[str, mx.array]

_STATE_TYPES = (mx.array, dict, list, tuple)
_CONTAINERS = (dict, list)
_PARAMETER_TYPES = (mx.array, dict, list)


class _StateEntry:
    """Reads one entry of a module's state as an attribute.

    `__getattr__` gives the same value, but only after Python has built and dropped an
    `AttributeError`, which takes four times as long. Decoding reads hundreds for each token.
    """

    __slots__ = ("name", "owner")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner = owner
        self.name = name

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is not None and (value := dict.get(module, self.name)) is not None:
            return value
        # Look further, as if this descriptor were not here.
        try:
            return getattr(super(self.owner, kind if module is None else module), self.name)
        except AttributeError as error:
            if not isinstance(error.obj, super):  # It is a property's own.
                raise
            name = (kind or type(module)).__name__
            raise AttributeError(f"'{name}' object has no attribute '{self.name}'") from None


class Module(dict[str, Any]):
    """A layer or a model: its arrays, its submodules, and a `__call__` that uses them.

    Arrays, dicts, lists and tuples that are assigned as attributes make up the module's state,
    which is the dict that it is. Arrays in it are parameters, also inside lists, dicts and
    submodules, unless they are in a tuple or the attribute's name starts with an underscore.
    """

    __call__: Callable[..., Any]

    def __init__(self) -> None:
        self._no_grad: set[str] = set()
        self._training = True

    # Attributes

    def __getattr__(self, key: str) -> Any:
        if key in self:
            return self[key]
        return object.__getattribute__(self, key)  # Raises the usual error, or a property's own.

    def __setattr__(self, key: str, val: Any) -> None:
        kind = type(self)
        if not isinstance(val, _STATE_TYPES):
            object.__setattr__(self, key, val)
            dict.pop(self, key, None)
        elif key in self or not hasattr(kind, key):
            if key not in kind.__dict__ and key not in self:
                setattr(kind, key, _StateEntry(kind, key))
            self.__dict__.pop(key, None)
            self[key] = val
        elif hasattr(getattr(kind, key), "__set__"):
            object.__setattr__(self, key, val)
        else:
            raise AttributeError(
                f"[{kind.__name__}] The class already has an attribute '{key}', which would hide "
                f"this {type(val).__name__}. Give it another name."
            )

    def __dir__(self) -> Iterable[str]:
        """The class also knows the state of its other instances, which is left out."""
        owners = [vars(kind) for kind in type(self).__mro__]
        return {*vars(self), *map(str, self)}.union(
            name
            for members in owners
            for name, member in members.items()
            if not isinstance(member, _StateEntry)
        )

    def __delattr__(self, name: str) -> None:
        if name in self:
            del self[name]
        else:
            object.__delattr__(self, name)

    @property
    def training(self) -> bool:
        """Whether the module is in training mode; see `train`."""
        assume(self, ("_training",))
        return self._training

    @property
    def state(self) -> Self:
        """The live state, for the `inputs` and `outputs` of `mx.compile`, and for `mx.eval`."""
        return self

    def _extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ""

    def __repr__(self) -> str:
        lines = "".join(f"({path}): {child!r}\n" for path, child in self._named_children())
        body = "\n" + textwrap.indent(lines, "  ") if lines else ""
        return f"{type(self).__name__}({self._extra_repr()}{body})"

    # Reading parameters and submodules

    @staticmethod
    def is_module(value: Any) -> bool:
        """Whether `value` is a `Module`."""
        return isinstance(value, Module)

    @staticmethod
    def valid_child_filter(module: "Module", key: str, value: Any) -> bool:
        """The filter of `children`: keeps modules, and whatever may hold one."""
        return isinstance(value, _CONTAINERS)

    @staticmethod
    def valid_parameter_filter(module: "Module", key: str, value: Any) -> bool:
        """The filter of `parameters`: keeps public arrays, and whatever may hold one."""
        return isinstance(value, _PARAMETER_TYPES) and not key.startswith("_")

    @staticmethod
    def trainable_parameter_filter(module: "Module", key: str, value: Any) -> bool:
        """The filter of `trainable_parameters`: also drops what is frozen."""
        assume(module, ("_no_grad",))
        return (
            isinstance(value, _PARAMETER_TYPES)
            and not key.startswith("_")
            and key not in module._no_grad
        )

    def filter_and_map(
        self,
        filter_fn: _Filter,
        map_fn: Callable[[Any], Any] | None = None,
        is_leaf_fn: _Filter | None = None,
    ) -> dict[str, Any]:
        """The state as plain dicts and lists, with what `filter_fn` keeps and `map_fn` applied.

        Both predicates get the nearest module, the path from there, and the value. What is
        dropped from a list or a plain dict leaves `{}` in its place.
        """
        return {
            key: _select(self, key, value, filter_fn, map_fn, is_leaf_fn)
            for key, value in self.items()
            if filter_fn(self, key, value)
        }

    def parameters(self) -> dict[str, Any]:
        """The tree of all parameters."""
        return self.filter_and_map(self.valid_parameter_filter)

    def trainable_parameters(self) -> dict[str, Any]:
        """The tree of the parameters that are not frozen."""
        return self.filter_and_map(self.trainable_parameter_filter)

    def children(self) -> dict[str, Any]:
        """The tree of the direct submodules."""
        return self.filter_and_map(self.valid_child_filter, is_leaf_fn=_is_module)

    def leaf_modules(self) -> dict[str, Any]:
        """The tree of the submodules, at any depth, that have none of their own."""
        return self.filter_and_map(self.valid_child_filter, is_leaf_fn=_is_childless_module)

    def _named_children(self) -> list[tuple[str, "Module"]]:
        return tree_flatten(self.children(), is_leaf=self.is_module)

    def apply_to_modules(self, apply_fn: Callable[[str, "Module"], Any]) -> Self:
        """Calls `apply_fn(path, module)` on this module, whose path is "", and on all below it."""
        pending: list[tuple[str, Module]] = [("", self)]
        while pending:
            path, module = pending.pop()
            apply_fn(path, module)
            prefix = f"{path}." if path else ""
            pending.extend((prefix + name, child) for name, child in module._named_children())
        return self

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """This module and all below it, each with its path."""
        found: list[tuple[str, Module]] = []
        self.apply_to_modules(lambda path, module: found.append((path, module)))
        return found

    def modules(self) -> list["Module"]:
        """This module and all below it."""
        return [module for _, module in self.named_modules()]

    # Replacing parameters and submodules

    def update(self, parameters: dict[str, Any], strict: bool = True) -> Self:  # type: ignore[override]
        """Puts the arrays of a whole or partial tree in the places of the module's own.

        An entry that has no such place is a `ValueError`, or is skipped if `strict` is false.
        """
        with Claim(self):
            _assign(self, parameters, mx.array, strict)
        return self

    def update_modules(self, modules: dict[str, Any], strict: bool = True) -> Self:
        """Like `update`, for a tree of submodules."""
        with Claim(self):
            _assign(self, modules, Module, strict)
        return self

    def apply(
        self, map_fn: Callable[[mx.array], mx.array], filter_fn: _Filter | None = None
    ) -> Self:
        """Replaces each parameter, or each that `filter_fn` keeps, with `map_fn` of it."""
        keep = filter_fn or self.valid_parameter_filter
        with Claim(self):
            return self.update(self.filter_and_map(keep, map_fn))

    def set_dtype(
        self,
        dtype: mx.Dtype,
        predicate: Callable[[mx.Dtype], bool] | None = lambda x: mx.issubdtype(x, mx.floating),
    ) -> None:
        """Casts the parameters whose type satisfies `predicate`; `None` means all of them."""
        self.apply(lambda a: a.astype(dtype) if predicate is None or predicate(a.dtype) else a)

    # Files

    def load_weights(
        self, file_or_weights: str | os.PathLike[str] | _Weights, strict: bool = True
    ) -> Self:
        """Takes parameters from a .safetensors or .npz file, or from `(path, array)` pairs.

        If `strict`, names and shapes must match the model's exactly, or nothing changes.
        Otherwise those that the model has are taken as they are.
        """
        if isinstance(file_or_weights, (str, os.PathLike)):
            loaded = mx.load(os.fspath(file_or_weights))
            if not isinstance(loaded, dict):
                raise ValueError(
                    f"[load_weights] {file_or_weights} holds one array with no name. "
                    "Use a .safetensors or .npz file."
                )
            file_or_weights = loaded
        weights = dict(file_or_weights)
        if strict:
            _check_weights(weights, dict(tree_flatten(self.parameters())))
        arrays = self.filter_and_map(lambda _, __, value: isinstance(value, _PARAMETER_TYPES))
        return self.update(tree_map_with_path(weights.get, arrays), strict=False)

    def save_weights(self, file: str | os.PathLike[str]) -> None:
        """Writes the parameters to a .safetensors or .npz file, as its suffix says."""
        file = os.fspath(file)
        weights = dict(tree_flatten(self.parameters()))
        if file.endswith(".safetensors"):
            mx.save_safetensors(file, weights)
        elif file.endswith(".npz"):
            mx.savez(file, **weights)
        else:
            raise ValueError(f"[save_weights] The name {file} must end in .safetensors or .npz.")

    # Freezing and modes

    def freeze(self, *, recurse: bool = True, keys: _Keys = None, strict: bool = False) -> Self:
        """Leaves parameters out of `trainable_parameters`, and so out of gradients.

        `keys` picks them by attribute name, such as "bias"; the default is all. `recurse` takes
        in the submodules. If `strict`, a key that no module has is a `KeyError`.
        """
        modules, names = self._freezing_scope("freeze", recurse, keys, strict)
        for module in modules:
            module._no_grad.update(module._own_parameter_paths() if names is None else names)
        return self

    def unfreeze(self, *, recurse: bool = True, keys: _Keys = None, strict: bool = False) -> Self:
        """Undoes `freeze`, whose arguments it takes."""
        modules, names = self._freezing_scope("unfreeze", recurse, keys, strict)
        for module in modules:
            module._no_grad = set() if names is None else module._no_grad.difference(names)
            module._no_grad.update(module._statistics())
        return self

    def _statistics(self) -> Iterable[str]:
        """The parameters that are not learned by gradient, and so stay frozen."""
        return ()

    def _own_parameter_paths(self) -> list[str]:
        own = self.filter_and_map(
            lambda module, key, value: (
                not isinstance(value, Module) and self.valid_parameter_filter(module, key, value)
            )
        )
        return [path for path, _ in tree_flatten(own)]

    def _freezing_scope(
        self, method: str, recurse: bool, keys: _Keys, strict: bool
    ) -> tuple[list["Module"], list[str] | None]:
        modules = self.modules() if recurse else [self]
        if keys is None:
            return modules, None
        names = [keys] if isinstance(keys, str) else list(keys)
        for name in names if strict else ():
            if not any(name in m or name in m._own_parameter_paths() for m in modules):
                raise KeyError(f"[{method}] {type(self).__name__} has no member named '{name}'.")
        return modules, names

    def _set_training_mode(self, mode: bool) -> None:
        self._training = mode

    def train(self, mode: bool = True) -> Self:
        """Sets the mode of this module and all below it. Dropout and `BatchNorm` depend on it."""
        return self.apply_to_modules(lambda _, module: module._set_training_mode(mode))

    def eval(self) -> Self:
        """`train(False)`. This computes nothing; for that, see `mx.eval`."""
        return self.train(False)


def _is_module(module: Module, key: str, value: Any) -> bool:
    return isinstance(value, Module)


def _is_childless_module(module: Module, key: str, value: Any) -> bool:
    return isinstance(value, Module) and not value._named_children()


def _select(
    module: Module,
    path: str,
    value: Any,
    keep: _Filter,
    map_fn: Callable[[Any], Any] | None,
    is_leaf: _Filter | None,
) -> Any:
    """What `filter_and_map` makes of one value that it keeps."""
    if not isinstance(value, _CONTAINERS) or (is_leaf and is_leaf(module, path, value)):
        return value if map_fn is None else map_fn(value)
    if isinstance(value, Module):
        return value.filter_and_map(keep, map_fn, is_leaf)

    selected = {}
    for key, child in children(value):
        child_path = f"{path}.{key}"
        kept = keep(module, child_path, child)
        selected[key] = _select(module, child_path, child, keep, map_fn, is_leaf) if kept else {}
    return selected if isinstance(value, dict) else list(selected.values())


def _assign(target: Any, source: Any, leaf: type, strict: bool, path: tuple[Any, ...] = ()) -> None:
    """Copies the `leaf`s of the tree `source` over those of the tree `target`."""
    if not isinstance(source, _CONTAINERS) or not isinstance(target, _CONTAINERS):
        if strict:
            found, given = type(target).__name__, type(source).__name__
            raise _misfit(leaf, path, f"is of type {found}, and cannot take the given {given}")
        return

    for key, new in children(source):
        if isinstance(target, list):
            present = isinstance(key, int) and 0 <= key < len(target)
        else:
            # `tree_unflatten` cannot tell a dict with the keys "0", "1"... from a list.
            key = key if key in target else str(key)
            present = key in target
        if not present:
            if strict:
                raise _misfit(leaf, (*path, key), "does not exist")
        elif isinstance(target[key], leaf) and (
            isinstance(new, leaf) or not (strict or leaf is Module or isinstance(new, _CONTAINERS))
        ):
            target[key] = new
        elif type(new) is not dict or new:  # `{}` marks what a filter dropped.
            _assign(target[key], new, leaf, strict, (*path, key))


def _misfit(leaf: type, path: tuple[Any, ...], problem: str) -> ValueError:
    method = "update_modules" if leaf is Module else "update"
    place = f"The module's '{'.'.join(map(str, path))}'" if path else "The module"
    return ValueError(f"[{method}] {place} {problem}.")


def _check_weights(weights: Mapping[str, Any], parameters: Mapping[str, mx.array]) -> None:
    problems = [
        f"{problem} {_some_of(names)}."
        for problem, names in (
            ("The weights lack", parameters.keys() - weights.keys()),
            ("The model has no place for", weights.keys() - parameters.keys()),
        )
        if names
    ]
    if problems:
        raise ValueError(f"[load_weights] {' '.join(problems)} Pass strict=False to load the rest.")
    for name, parameter in parameters.items():
        weight = weights[name]
        if not isinstance(weight, mx.array):
            raise ValueError(
                f"[load_weights] '{name}' must be an array, not {type(weight).__name__}."
            )
        if weight.shape != parameter.shape:
            raise ValueError(
                f"[load_weights] '{name}' must have shape {parameter.shape}, not {weight.shape}."
            )


def _some_of(names: set[str], most: int = 8) -> str:
    shown = ", ".join(f"'{name}'" for name in sorted(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
