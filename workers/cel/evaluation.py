"""Evaluates device selectors. The runtime is large, so import this only when one is met."""

from cachetools import LRUCache

from workers.cel.confinement import TooCostly, run_confined
from workers.cel.program import compile_selector
from workers.model.devices import Properties

# One device is enough to condemn a selector: trying each would use up every attempt's time.
_too_costly: LRUCache[str, str] = LRUCache(maxsize=256)


def evaluate(source: str, device: Properties) -> bool | str:
    """Whether the selector picks the device, or else what went wrong."""
    program = compile_selector(source)
    if isinstance(program, str):
        return program
    if program.reads is not None:
        device = device.with_only(program.reads)
    if program.is_cheap:
        return program.run(device)
    if source not in _too_costly:
        try:
            return run_confined(source, device)
        except TooCostly as error:
            _too_costly[source] = f"CEL runtime error: {error}"
    return _too_costly[source]
