"""Which attributes and capacities a selector can read.

Real devices all differ, by a UUID or a bus address, but few selectors look at those. With the rest
taken away, one evaluation serves thousands of devices.
"""

from collections.abc import Mapping
from enum import Enum, auto

from workers.cel.syntax import BIND, Expr, children
from workers.model.devices import Properties

_LOOKUPS = ("_[_]", "_[?_]", "_?._")


class _Part(Enum):
    """Of the variable `device`, from the outside in."""

    DEVICE = auto()
    DOMAINS = auto()
    NAMES = auto()


_Scope = Mapping[str, _Part | None]


class _ReadsAll(Exception):
    """A part is used as a whole, as in a loop, or with a name that is computed."""


def names_read(tree: Expr) -> tuple[str, ...] | None:
    """Each with the slash that follows its domain. None if it may be any. For a tree as parsed."""
    reader = _Reader()
    try:
        reader.value(tree, {"device": _Part.DEVICE})
    except _ReadsAll:
        return None
    return tuple(f"/{name}" for name in sorted(reader.names))


def narrow(device: Properties, names: tuple[str, ...]) -> Properties:
    return Properties(
        device.driver,
        tuple([each for each in device.attributes if each.name.endswith(names)]),
        tuple([each for each in device.capacities if f"/{each.name}".endswith(names)]),
        device.allow_multiple_allocations,
    )


class _Reader:
    def __init__(self) -> None:
        self.names: set[str] = set()

    def value(self, node: Expr, scope: _Scope) -> None:
        """The node's whole value is used."""
        if self._part(node, scope):
            raise _ReadsAll

    def _part(self, node: Expr, scope: _Scope) -> _Part | None:
        """The part of the device that the node stands for, if any."""
        call = node.call
        if node.ident.name == ".device":  # `rewriting` does not follow this spelling
            raise _ReadsAll
        if node.HasField("ident"):
            return scope.get(node.ident.name)
        if node.HasField("select"):
            inner = self._field(self._part(node.select.operand, scope), node.select.field)
            return None if node.select.test_only else inner
        if node.HasField("loop"):
            self._loop(node.loop, scope)
        elif call.function in _LOOKUPS:
            outer, key = self._part(call.args[0], scope), call.args[1]
            self.value(key, scope)
            if outer is _Part.DEVICE:
                raise _ReadsAll
            return self._field(outer, key.constant.text)
        elif call.function == "@in" and call.args[0].constant.text:
            if (outer := self._part(call.args[1], scope)) in (_Part.DEVICE, _Part.DOMAINS):
                raise _ReadsAll
            self._field(outer, call.args[0].constant.text)
        else:
            for child in children(node):
                self.value(child, scope)
        return None

    def _field(self, outer: _Part | None, name: str) -> _Part | None:
        """The name is empty if it is computed. Any domain may be, as an unknown one is empty."""
        if outer is _Part.DEVICE:
            return _Part.DOMAINS if name in ("attributes", "capacity") else None
        if outer is _Part.DOMAINS:
            return _Part.NAMES
        if outer is _Part.NAMES:
            if not name:
                raise _ReadsAll
            self.names.add(name)
        return None

    def _loop(self, loop: Expr, scope: _Scope) -> None:
        if loop.iter_var == BIND:
            self.value(loop.result, {**scope, loop.accu_var: self._part(loop.accu_init, scope)})
            return
        self.value(loop.iter_range, scope)
        self.value(loop.accu_init, scope)
        inside = {**scope, **dict.fromkeys((loop.iter_var, loop.iter_var2, loop.accu_var))}
        self.value(loop.condition, inside)
        self.value(loop.step, inside)
        self.value(loop.result, {**scope, loop.accu_var: None})
