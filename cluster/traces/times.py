"""Moments, as `--since` takes them and as reports give them."""

import re
from datetime import UTC, datetime

from workers.config.errors import quote

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AMOUNT = r"([0-9]{1,9}(?:\.[0-9]+)?)([smhdw])"


def moment(text: str, now: float) -> float:
    """So long ago, or a date and time. That is in UTC unless it has an offset."""
    text = text.strip()
    if re.fullmatch(f"(?:{_AMOUNT})+", text):
        ago = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text))
        return max(0.0, now - ago)
    try:
        given = datetime.fromisoformat(text.removesuffix(" UTC"))
    except ValueError:
        examples = "90m or 2d, or a time such as 2026-03-01T03:00"
        raise ValueError(f"must be an age such as {examples}, not {quote(text)}") from None
    return min(max(0.0, given.replace(tzinfo=given.tzinfo or UTC).timestamp()), now + _UNITS["d"])


def when(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
