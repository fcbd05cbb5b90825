"""Detects changes to the Python state that a function reads: attributes, closures, globals and tensor addresses."""

import dis
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

SCALAR_TYPES = (bool, int, float, str, type(None))

_HOOK_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Modules are followed to any depth, functions to this one, and other objects to their own attributes.
_MAX_DEPTH = 3
# A longer container is compared by identity, as it holds data and not configuration.
_MAX_LENGTH = 1024


class _Identity:
    """Equals one object. Keeping a reference prevents the reuse of its address."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return other is self.value


class _TensorIdentity:
    """Equals one tensor while it keeps its storage. The alias keeps that storage allocated for a graph to read."""

    __slots__ = ("address", "alias", "requires_grad", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.alias, self.requires_grad = tensor, tensor.detach(), tensor.requires_grad
        self.address = tensor.data_ptr()
        # A GPU kernel receives the value of a CPU scalar, not its address.
        self.version = tensor._version if tensor.is_cpu and not tensor.ndim and not tensor.is_inference() else None

    def __eq__(self, other: Any) -> bool:
        return (
            other is self.tensor
            and other.data_ptr() == self.address
            and other.requires_grad == self.requires_grad
            and (self.version is None or other._version == self.version)
        )


class Snapshot:
    """The state reachable from `roots`, copied into plain containers so that `==` compares it without Python loops."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.has_hooks = False
        self._visited: set[int] = set()
        self._namespaces: list[dict[str, Any]] = []
        self._expected_namespaces: list[dict[str, Any]] = []
        self._variables: list[tuple[Callable[[], Any], Any]] = []  # a getter and its expected value
        for root in roots:
            self._copy_value(root, 0)

    def is_current(self) -> bool:
        try:
            return self._expected_namespaces == self._namespaces and all(e == get() for get, e in self._variables)
        except (RuntimeError, ValueError):  # a scalar has been replaced with an array
            return False

    def _copy_value(self, value: Any, depth: int) -> Any:
        if isinstance(value, SCALAR_TYPES):
            return value
        # A wrapper subclass, such as a quantised tensor, has no storage and holds its data in attributes.
        if isinstance(value, Tensor) and value.layout == torch.strided and not hasattr(value, "__tensor_flatten__"):
            return _TensorIdentity(value)
        kind: Any = type(value)
        if (
            kind in (dict, OrderedDict, list, tuple, set)
            and len(value) <= _MAX_LENGTH
            and id(value) not in self._visited
        ):
            if not value or kind is set:
                return {} if kind is OrderedDict else kind(value)
            self._visited.add(id(value))  # for the duration of the copy, since a container may hold itself
            items = [self._copy_value(item, depth) for item in (value.values() if isinstance(value, dict) else value)]
            self._visited.remove(id(value))
            return kind(zip(value, items, strict=True)) if isinstance(value, dict) else kind(items)
        if id(value) not in self._visited and (isinstance(value, nn.Module) or depth < _MAX_DEPTH):
            self._visited.add(id(value))
            self._watch_object(value, depth)
        return value if kind.__eq__ is object.__eq__ else _Identity(value)

    def _watch_object(self, value: Any, depth: int) -> None:
        getters: list[Callable[[], Any]] = []
        if isinstance(value, nn.Module):
            self.has_hooks |= any(vars(value)[name] for name in _HOOK_NAMES)
            self._copy_value(type(value).forward, 1)
            self._watch_namespace(vars(value), _MAX_DEPTH if self.has_hooks else 1)  # a hook's own state is irrelevant
        elif isinstance(value, MethodType):
            self._copy_value([value.__self__, value.__func__], depth)
        elif isinstance(value, partial):
            getters = [lambda: (value.func, value.args, value.keywords)]
        elif isinstance(value, FunctionType):
            getters = [partial(getattr, cell, "cell_contents") for cell in value.__closure__ or ()]
            getters += [partial(value.__globals__.get, name) for name in _list_global_names(value.__code__)]
            getters += [lambda: value.__defaults__] if value.__defaults__ else []
        elif hasattr(value, "__dict__") and not isinstance(value, (ModuleType, type)):
            self._watch_namespace(vars(value), _MAX_DEPTH)
        for getter in getters:
            with suppress(ValueError):  # an empty cell
                self._variables.append((getter, self._copy_value(getter(), depth + 1)))

    def _watch_namespace(self, namespace: dict[str, Any], depth: int) -> None:
        expected = {name: self._copy_value(value, depth) for name, value in namespace.items()}
        self._namespaces.append(namespace)
        self._expected_namespaces.append(expected)


@cache
def _list_global_names(code: CodeType) -> set[str]:
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"}
    return names.union(*(_list_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
