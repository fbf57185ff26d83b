"""Which attributes and capacities a selector can read, and how much of each.

Real devices all differ, by a UUID or a bus address. But few selectors look at those, and most that
do only compare them with a literal. One evaluation then serves thousands of devices.
"""

from collections.abc import Mapping
from enum import Enum, auto
from operator import methodcaller

from workers.cel.syntax import BIND, Expr, children
from workers.model.devices import Reads, TextTest

_LOOKUPS = ("_[_]", "_[?_]", "_?._")
_STRING_METHODS = {"startsWith": "startswith", "endsWith": "endswith", "contains": "__contains__"}


class _Part(Enum):
    """Of the variable `device`, from the outside in."""

    DEVICE = auto()
    DOMAINS = auto()
    NAMES = auto()


_Meaning = _Part | str | None
"""A part of the device, the value under a name, or neither."""
_Scope = Mapping[str, _Meaning]


class _ReadsAll(Exception):
    """A part is used as a whole, as in a loop, or with a name that is computed."""


def reads_of(tree: Expr) -> Reads | None:
    """None if it may read anything. For a tree as parsed."""
    reader = _Reader()
    try:
        reader.value(tree, {"device": _Part.DEVICE})
    except _ReadsAll:
        return None
    return reader.reads


def _text_test(call: Expr) -> tuple[Expr, TextTest] | None:
    """The operand, if the call only tests it against literal strings, and the same test."""
    literals = [argument.constant.text for argument in call.args]  # empty for any other node
    if call.function in ("_==_", "_!=_") and any(literals):
        return call.args[0 if literals[1] else 1], (literals[1] or literals[0]).__eq__
    if call.function == "@in":
        listed = frozenset(element.constant.text for element in call.args[1].list.elements)
        return (call.args[0], listed.__contains__) if listed and all(listed) else None
    if call.function in _STRING_METHODS and len(literals) == 1 and literals[0]:
        return call.target, methodcaller(_STRING_METHODS[call.function], literals[0])
    return None


class _Reader:
    def __init__(self) -> None:
        self.reads: dict[str, tuple[TextTest, ...] | None] = {}

    def value(self, node: Expr, scope: _Scope, test: TextTest | None = None) -> None:
        """The node's whole value is used, or only what the test says of it."""
        self._use(self._part(node, scope), test)

    def _use(self, meaning: _Meaning, test: TextTest | None = None) -> None:
        if isinstance(meaning, _Part):
            raise _ReadsAll
        if meaning and (tests := self.reads[meaning]) is not None:
            self.reads[meaning] = (*tests, test) if test else None

    def _part(self, node: Expr, scope: _Scope) -> _Meaning:
        """What the node stands for."""
        if node.ident.name == ".device":  # `rewriting` does not follow this spelling
            raise _ReadsAll
        if node.HasField("ident"):
            return scope.get(node.ident.name)
        if node.HasField("select"):
            inner = self._field(self._part(node.select.operand, scope), node.select.field)
            return None if node.select.test_only else inner
        if node.HasField("call"):
            return self._call(node.call, scope)
        if node.HasField("loop"):
            self._loop(node.loop, scope)
        else:
            for child in children(node):
                self.value(child, scope)
        return None

    def _call(self, call: Expr, scope: _Scope) -> _Meaning:
        if call.function in _LOOKUPS:
            outer, key = self._part(call.args[0], scope), call.args[1]
            self.value(key, scope)
            if outer is _Part.DEVICE:
                raise _ReadsAll
            return self._field(outer, key.constant.text)
        if call.function == "orValue" and len(call.args) == 1:
            self.value(call.args[0], scope)
            if isinstance(target := self._part(call.target, scope), _Part):
                raise _ReadsAll
            return target
        if call.function == "@in" and call.args[0].constant.text:
            if (outer := self._part(call.args[1], scope)) in (_Part.DEVICE, _Part.DOMAINS):
                raise _ReadsAll
            self._field(outer, call.args[0].constant.text)
        elif tested := _text_test(call):
            self.value(tested[0], scope, tested[1])
        else:
            for operand in (call.target, *call.args):
                self.value(operand, scope)
        return None

    def _field(self, outer: _Meaning, name: str) -> _Meaning:
        """The name is empty if it is computed. Any domain may be, as an unknown one is empty."""
        if outer is _Part.DEVICE:
            return _Part.DOMAINS if name in ("attributes", "capacity") else None
        if outer is _Part.DOMAINS:
            return _Part.NAMES
        if outer is _Part.NAMES:
            if not name:
                raise _ReadsAll
            self.reads.setdefault(name, ())
            return name
        self._use(outer)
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
