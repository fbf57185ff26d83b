"""Says, in terms that the runtime knows, what it lacks and no Python function can supply."""

from collections.abc import Callable, Mapping

from workers.cel.syntax import Expr, children, string, walk

_DEVICE, _DOMAINS = "the device", "a map from domains"
_Scope = Mapping[str, str | None]
"""Which of those two each variable is known to be."""

# Optional values cannot pass to or from Python. A and B are the operands, the receiver first.
_UNWRAP = "A.filter(each, each.hasValue()).map(each, each.value())"
_CALLS = {
    ("", "validate", 2): "optional.ofNonZeroValue(formatErrors(A, B))",
    ("format", "named", 1): "optional.ofNonZeroValue(formatOrEmpty(A))",
    ("", "unwrapOpt", 1): _UNWRAP,
    ("optional", "unwrap", 1): _UNWRAP,
}
# Looking up an unknown domain gives an empty map, although `in` and loops do not find it.
_DOMAIN = "A[?B].orValue({})"
_LOOKUPS = {"_[_]": _DOMAIN, "_[?_]": f"optional.of({_DOMAIN})", "_?._": f"optional.of({_DOMAIN})"}


class Rewriter:
    def __init__(self, parse: Callable[[str], Expr]) -> None:
        self._parse = parse

    def rewrite(self, tree: Expr) -> None:
        self._visit(tree, {"device": _DEVICE})

    def _visit(self, node: Expr, scope: _Scope) -> None:
        call = node.call
        if call.function == "exists_one" and call.HasField("target") and len(call.args) == 3:
            node.CopyFrom(self._exists_one(call))
        elif call.function == "cel.@mapInsert":  # transformMap calls it, but it has no body
            call.function = "mapInsert"
        if node.HasField("loop"):
            self._visit_loop(node.loop, scope)
            return
        for child in children(node):
            self._visit(child, scope)
        if replacement := self._lookup(node, scope) or self._call(node.call):
            node.CopyFrom(replacement)

    def _visit_loop(self, loop: Expr, scope: _Scope) -> None:
        """`cel.bind` is a loop too: over nothing, with its variable as the accumulator."""
        self._visit(loop.iter_range, scope)
        self._visit(loop.accu_init, scope)
        after = {**scope, loop.accu_var: _meaning(loop.accu_init, scope)}
        inside = after | {loop.iter_var: None, loop.iter_var2: None}
        self._visit(loop.condition, inside)
        self._visit(loop.step, inside)
        self._visit(loop.result, after)

    def _exists_one(self, call: Expr) -> Expr:
        """With two variables, the parser knows this macro only by its other name."""
        first, second, predicate = call.args
        loop = self._fill("A.existsOne(first, second, B)", call.target, predicate)
        loop.loop.iter_var, loop.loop.iter_var2 = first.ident.name, second.ident.name
        return loop

    def _lookup(self, node: Expr, scope: _Scope) -> Expr | None:
        call, select = node.call, node.select
        if call.function in _LOOKUPS and _meaning(call.args[0], scope) == _DOMAINS:
            return self._fill(_LOOKUPS[call.function], *call.args)
        if _meaning(select.operand, scope) == _DOMAINS:
            template = "true" if select.test_only else _DOMAIN
            return self._fill(template, select.operand, string(select.field))
        return None

    def _call(self, call: Expr) -> Expr | None:
        count = len(call.args)
        if template := _CALLS.get(("", call.function, count + 1)):
            return self._fill(template, call.target, *call.args)
        if template := _CALLS.get((call.target.ident.name, call.function, count)):
            return self._fill(template, *call.args)
        return None

    def _fill(self, template: str, *operands: Expr) -> Expr:
        tree, named = self._parse(template), dict(zip("AB", operands, strict=False))
        for hole in [node for node in walk(tree) if node.ident.name in named]:
            hole.CopyFrom(named[hole.ident.name])
        return tree


def _meaning(node: Expr, scope: _Scope) -> str | None:
    if node.select.field in ("attributes", "capacity") and not node.select.test_only:
        return _DOMAINS if _meaning(node.select.operand, scope) == _DEVICE else None
    return scope.get(node.ident.name)
