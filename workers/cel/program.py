"""Compiles a selector, and runs it in this process.

Types are not checked beforehand. The API server has done that, and accepts more than the runtime's
checker would, such as `1 < 1.5`.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from cel_expr_python import cel
from google.protobuf.message import DecodeError

from workers.cel import cost, syntax
from workers.cel.library import FUNCTIONS, quantity_value, semver_value
from workers.cel.reads import reads_of
from workers.cel.rewriting import Rewriter
from workers.model.devices import Properties, Reads, qualified

_CONFIG = """
extensions:
  - name: bindings
  - name: lists
  - name: optional
  - name: sets
  - name: strings
  - name: two-var-comprehensions
"""
_NO_SUCH_KEY = re.compile(r'Key not found in map : "?(.*?)"?$')
_STATUS_CODE = re.compile(r"^[A-Z_]+: (ERROR: )?| \[[A-Z_]+\]$")


class Program(NamedTuple):
    expression: cel.Expression
    is_cheap: bool
    reads: Reads | None

    def run(self, device: Properties) -> bool | str:
        """Whether it picks the device, or else what went wrong."""
        try:
            result = self.expression.eval(data={"device": _variable(device)})
            kind = result.type()
            value = result.value() if kind in (cel.Type.BOOL, cel.Type.ERROR) else None
        except (RuntimeError, ValueError) as error:  # such as too long a loop
            return f"CEL runtime error: {_plain(error)}"
        if kind == cel.Type.ERROR:
            return f"CEL runtime error: {_plain(value)}"
        if not isinstance(value, bool):
            return f"CEL runtime error: the result is of type {kind.name()}, not bool"
        return value


@lru_cache(maxsize=256)
def compile_selector(source: str) -> Program | str:
    """The program, or else what is wrong with the source."""
    try:
        tree = _parse(source)
        reads = reads_of(tree)
        Rewriter(_parse).rewrite(tree)
        expression = _environment().deserialize(syntax.encode(tree))
    except (RuntimeError, ValueError, DecodeError) as error:
        return f"CEL compile error: {_plain(error)}"
    return Program(expression, cost.is_cheap(tree), reads)


def _parse(source: str) -> syntax.Expr:
    return syntax.decode(_environment().compile(source, disable_check=True).serialize())


def _plain(error: object) -> str:
    first_line = _STATUS_CODE.sub("", str(error).partition("\n")[0])
    return _NO_SUCH_KEY.sub(r"no such key: \1", first_line)[:300]


def _variable(device: Properties) -> dict[str, Any]:
    attributes: dict[str, dict[str, Any]] = {}
    capacity: dict[str, dict[str, Any]] = {}
    for attribute in device.attributes:
        domain, _, name = attribute.name.partition("/")
        value = attribute.value
        typed = semver_value(str(value)) if attribute.type == "version" else value
        attributes.setdefault(domain, {})[name] = typed
    for whole in device.capacities:
        domain, _, name = qualified(whole.name, device.driver).partition("/")
        capacity.setdefault(domain, {})[name] = quantity_value(whole.value)
    return {
        "driver": device.driver,
        "allowMultipleAllocations": device.allow_multiple_allocations,
        "attributes": attributes,
        "capacity": capacity,
    }


@cache
def _environment() -> cel.Env:
    def type_named(name: str) -> Any:
        return getattr(cel.Type, name.upper())

    overloads = defaultdict(list)
    for name, parameters, result, call in FUNCTIONS:
        overloads[name.removeprefix(".")].append(
            cel.Overload(
                f"{name}({parameters})",
                type_named(result),
                [type_named(parameter) for parameter in parameters.split()],
                is_member=name.startswith("."),
                impl=_callback(call),
            )
        )
    functions = [cel.FunctionDecl(name, forms) for name, forms in overloads.items()]
    return cel.NewEnv(
        config=cel.NewEnvConfigFromYaml(_CONFIG),
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        extensions=[cel.CelExtension("kubernetes", functions)],
    )


def _callback(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: call(*map(_from_runtime, arguments))


def _from_runtime(value: Any) -> Any:
    return bytes(value) if isinstance(value, bytearray) else value
