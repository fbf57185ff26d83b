"""The form that every answer takes, so that the terminal and the status page say the same."""

from collections.abc import Sequence

from msgspec import Struct

from workers.model import format_quantity


class Section(Struct, frozen=True):
    """Plain text only: sentences, then a table."""

    title: str = ""
    lines: Sequence[str] = ()
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], total: int | None = None, shown: int = 5) -> str:
    """A list such as "n1, n2 and 7 more"."""
    left_out = (len(names) if total is None else total) - len(names[:shown])
    return ", ".join(names[:shown]) + (f" and {left_out:,} more" if left_out > 0 else "")


def duration(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    for length, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(0.0, seconds):.0f} s"


def rounded(resource: str, amount: int) -> str:
    """A quantity for reading. Sums and shares of memory are seldom round."""
    if resource in ("memory", "ephemeral-storage") and amount >= 2**30:
        return f"{amount / 2**30:.1f}".removesuffix(".0") + "Gi"
    return format_quantity(resource, amount)
