"""Changes to an installation that are undone, however often Ctrl-C is pressed."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def between(do: Callable[[], object], undo: Callable[[], object]) -> Iterator[None]:
    """Neither is cut short, so each needs a timeout. If `do` fails, `undo` is not run."""
    with ExitStack() as stack:
        with _uninterrupted():
            do()
            stack.callback(_uninterrupted()(undo))
        yield


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """A signal that comes meanwhile takes effect at the end."""
    came: list[int] = []
    handlers = {each: signal.signal(each, lambda got, _: came.append(got)) for each in _ENDING}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
    if came:
        signal.raise_signal(came[0])
