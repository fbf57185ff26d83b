"""Tells the selectors that cannot take long, whatever the device, from those that might.

It errs on the side of caution. The others get the same result, in `confinement`, but more slowly.
"""

import re

from workers.cel.syntax import BIND, Expr, walk

# The operators, and functions whose work and result are in proportion to their arguments.
_LINEAR = re.compile(
    r"[-!_@].*|size|contains|startsWith|endsWith|lowerAscii|upperAscii|int|string"
    r"|hasValue|orValue|quantity|semver|compareTo|isGreaterThan|isLessThan|major|minor|patch"
)
_SHORT = 256
_COSTLY_TO_COMPILE = re.compile(r"\{|\\[pP]")  # counted repetition, and Unicode classes


def is_cheap(tree: Expr) -> bool:
    return all(map(_is_cheap_step, walk(tree)))


def _is_cheap_step(node: Expr) -> bool:
    if node.HasField("loop"):
        return node.loop.iter_var == BIND and _builds_nothing(node.loop.accu_init)
    if node.call.function == "matches" and node.call.args:
        pattern = node.call.args[-1].constant.text
        return 0 < len(pattern) <= _SHORT and not _COSTLY_TO_COMPILE.search(pattern)
    return not node.HasField("call") or bool(_LINEAR.fullmatch(node.call.function))


def _builds_nothing(tree: Expr) -> bool:
    """A variable can be used many times, so values built from variables can double and double."""
    return tree.ByteSize() <= _SHORT and not any(
        node.call.function == "_+_" or node.list.elements or node.map.entries for node in walk(tree)
    )
