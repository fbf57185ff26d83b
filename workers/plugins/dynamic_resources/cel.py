"""Evaluates device selectors. The runtime is large, so import this only when one is met."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

from workers.model.devices import Properties, qualified
from workers.plugins.dynamic_resources.cel_library import FUNCTIONS, quantity_value, semver_value
from workers.state.overrun import Overrun

# In Kubernetes, looking up an unknown domain gives an empty map, yet `in` does not find it. The
# runtime takes plain dicts, so lookups are sent to a copy that also has every domain named.
_STRING_OR_LOOKUP = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')|//.*"""
    r"|(?P<lookup>\bdevice\s*\.\s*(?:attributes|capacity))(?=\s*\[|\s*\.(?P<field>\w+)\b(?!\s*\())"
)
_PADDED = "OrEmpty"
_NO_SUCH_KEY = re.compile(r'Key not found in map : "?(.*?)"?$')
_STATUS_CODE = re.compile(r"^[A-Z_]+: (ERROR: )?| \[[A-Z_]+\]$")
_overruns: list[Overrun] = []


class _Program(NamedTuple):
    expression: cel.Expression
    domains: tuple[str, ...]


@lru_cache(maxsize=4096)
def evaluate(source: str, device: Properties) -> bool | str:
    """Whether the selector picks the device, or else what went wrong."""
    program = _compile(source)
    if isinstance(program, str):
        return program
    try:
        result = program.expression.eval(data={"device": _variable(device, program.domains)})
    except (RuntimeError, ValueError) as error:  # such as too long a loop
        return f"CEL runtime error: {_plain(error)}"
    finally:
        if _overruns:
            raise _overruns.pop()
    value = result.value()
    if result.type() == cel.Type.ERROR:
        return f"CEL runtime error: {_plain(value)}"
    if not isinstance(value, bool):
        return f"CEL runtime error: the result is of type {result.type().name()}, not bool"
    return value


def _plain(error: object) -> str:
    first_line = _STATUS_CODE.sub("", str(error).partition("\n")[0])
    return _NO_SUCH_KEY.sub(r"no such key: \1", first_line)[:300]


@lru_cache(maxsize=256)
def _compile(source: str) -> _Program | str:
    domains = []

    def redirect(match: re.Match[str]) -> str:
        if match["string"] or match["field"]:
            domains.append(match["field"] or match["string"][1:-1])
        return match[0] + _PADDED if match["lookup"] else match[0]

    try:
        expression = _environment().compile(_STRING_OR_LOOKUP.sub(redirect, source))
    except (RuntimeError, ValueError) as error:
        return f"CEL compile error: {_plain(error)}"
    return _Program(expression, tuple(domains))


def _variable(device: Properties, domains: tuple[str, ...]) -> dict[str, Any]:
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
    empty: dict[str, dict[str, Any]] = {domain: {} for domain in (device.driver, *domains)}
    return {
        "driver": device.driver,
        "allowMultipleAllocations": device.allow_multiple_allocations,
        "attributes": attributes,
        "capacity": capacity,
        f"attributes{_PADDED}": empty | attributes,
        f"capacity{_PADDED}": empty | capacity,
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
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
            ext_lists.ExtLists(),
            cel.CelExtension("kubernetes", functions),
        ],
    )


def _callback(call: Callable[..., Any]) -> Callable[..., Any]:
    """The runtime makes an error value of any exception. An overrun must not be cached as one."""

    def called(*arguments: Any) -> Any:
        try:
            return call(*map(_from_runtime, arguments))
        except Overrun as overrun:
            _overruns[:] = [overrun]
            raise

    return called


def _from_runtime(value: Any) -> Any:
    return bytes(value) if isinstance(value, bytearray) else value
