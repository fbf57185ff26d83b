"""What a limit tells people of its accounts, such as queues. It is plain data."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct


class Figures(Struct, frozen=True, kw_only=True):
    """Of one resource, in the units of a pod's requests. None is a term that does not apply."""

    used: int = 0
    held: int = 0
    """The room that is kept for its waiting pods."""
    demand: int = 0
    """What its running and waiting pods ask for."""
    waiting_pods: int = 0
    """How many of its waiting pods ask for some."""
    guarantee: int | None = None
    deserved: int | None = None
    share: int | None = None
    limit: int | None = None


class Statement(Struct, frozen=True, kw_only=True):
    """One account, with its descendants counted in. Its names become labels of metrics."""

    kind: str
    name: str
    parent: str = ""
    weight: int | None = None
    waiting_pods: int = 0
    problem: str = ""
    """Why it takes no new pods."""
    resources: Mapping[str, Figures] = {}


class Debit(NamedTuple):
    """The account that a waiting unit would be charged to, and with how much."""

    kind: str
    name: str
    amounts: Mapping[str, int]
