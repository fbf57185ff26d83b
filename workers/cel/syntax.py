"""CEL's syntax tree. The runtime hands it over as bytes, and ships no classes to read them."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from google.protobuf import any_pb2

from workers.model.protobuf import define_messages

Expr: TypeAlias = Any
BIND = "#unused"
"""The variable of the loop that `cel.bind` becomes."""

# From cel/expr/syntax.proto.
_MESSAGES = {
    "ParsedExpr": "2 expr Expr",
    "Expr": "2 id int64, 3 constant Constant, 4 ident Ident, 5 select Select, 6 call Call,"
    " 7 list List, 8 map Map, 9 loop Loop",
    "Constant": "6 text string",
    "Ident": "1 name string",
    "Select": "1 operand Expr, 2 field string, 3 test_only bool",
    "Call": "1 target Expr, 2 function string, 3 args *Expr",
    "List": "1 elements *Expr",
    "Map": "2 entries *Entry",
    "Entry": "3 key Expr, 4 value Expr",
    "Loop": "1 iter_var string, 8 iter_var2 string, 2 iter_range Expr, 3 accu_var string,"
    " 4 accu_init Expr, 5 condition Expr, 6 step Expr, 7 result Expr",
}
_TYPE_URL = "type.googleapis.com/cel.expr.ParsedExpr"
_ParsedExpr = define_messages(_MESSAGES)["ParsedExpr"]


def decode(serialized: bytes) -> Expr:
    return _ParsedExpr.FromString(any_pb2.Any.FromString(serialized).value).expr


def encode(tree: Expr) -> bytes:
    for number, node in enumerate(walk(tree), start=1):
        node.id = number
    parsed = _ParsedExpr(expr=tree).SerializeToString()
    return bytes(any_pb2.Any(type_url=_TYPE_URL, value=parsed).SerializeToString())


def string(text: str) -> Expr:
    node = _ParsedExpr().expr
    node.constant.text = text
    return node


def children(node: Expr) -> Iterator[Expr]:
    for field, value in node.ListFields():
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from [part] if field.message_type.name == "Expr" else children(part)


def walk(node: Expr) -> Iterator[Expr]:
    yield node
    for child in children(node):
        yield from walk(child)
