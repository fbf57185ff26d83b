"""What the run needs to know of an installation."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

Fault = Callable[[str], AbstractContextManager[None]]
"""Takes the leader's id. Entering breaks something; leaving, even on Ctrl-C, undoes that."""


class Target(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def faults(self) -> Mapping[str, Fault]:
        """Those that this installation has the parts for. A docstring says what each does."""

    @property
    def replicas(self) -> list[str]:
        """The ids that they would write in the Lease."""

    def is_whole(self) -> bool:
        """Whether every part that it began with is ready."""
