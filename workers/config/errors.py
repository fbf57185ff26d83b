"""How a mistake in a user's file is worded: one printable line that says where it is."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

FieldPath = tuple[str | int, ...]

_LONGEST_QUOTE = 80


class InputError(ValueError):
    """A file cannot be used. The message is one line, and safe to print on a terminal."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class FieldError(Exception):
    """A field is wrong. Whoever knows the file and the object turns this into an InputError."""

    def __init__(self, path: FieldPath, problem: str) -> None:
        super().__init__(f"{spell(path)}: {problem}" if path else problem)
        self.path = path
        self.problem = problem


def printable(text: str) -> str:
    """Spell out line breaks, escape codes and direction marks, so that they cannot act."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def quote(value: object) -> str:
    """A value as a message mentions it."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return "a list"
    if value is None:
        return "nothing"
    if isinstance(value, bool):
        return str(value).lower()
    return f'"{shorten(value)}"' if isinstance(value, str) else shorten(str(value))


def spell(path: FieldPath) -> str:
    """("spec", "containers", 0, "name") is spec.containers[0].name."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{shorten(step)}" for step in path)
    return "".join(steps).removeprefix(".")


def nearest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The valid name that `name` is most likely a misspelling of."""
    by_lowercase = {candidate.lower(): candidate for candidate in valid}
    close = get_close_matches(shorten(name).lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[close[0]] if close else None


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    choices = sorted(valid)
    if match := nearest(name, choices):
        return f'did you mean "{match}"?'
    return "expected one of " + ", ".join(choices) if choices else "none is expected here"


def field_error(error: ValueError, within: FieldPath = ()) -> FieldError:
    """Take the path back out of the model's "spec.containers[0].name: problem"."""
    where, separator, problem = str(error).partition(": ")
    if not separator or " " in where:
        return FieldError(within, str(error))
    steps = re.findall(r"\[(\d+)\]|([^.]+?)(?=\[\d|\.|$)", where)
    return FieldError((*within, *(int(index) if index else name for index, name in steps)), problem)
