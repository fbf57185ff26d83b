"""Finding the word that somebody meant to type."""

from collections.abc import Iterable
from difflib import SequenceMatcher

MOST_CHECKED = 32
"""How many of a pod's words are looked up, so that a huge pod costs no more than a usual one."""


def is_typo(typed: str, meant: str) -> bool:
    """Whether two words differ only in case, or by a letter or two."""
    if typed == meant:
        return False
    typed, meant = typed.lower(), meant.lower()
    allowed = min(2, len(meant) // 3)
    if abs(len(typed) - len(meant)) > allowed:
        return False
    while typed and meant and typed[0] == meant[0]:
        typed, meant = typed[1:], meant[1:]
    while typed and meant and typed[-1] == meant[-1]:
        typed, meant = typed[:-1], meant[:-1]
    if (typed + meant).isdigit():
        return False  # node-17 is another node than node-18
    kept = sum(block.size for block in SequenceMatcher(a=typed, b=meant).get_matching_blocks())
    return max(len(typed), len(meant)) - kept <= allowed


def is_typo_of_key(typed: str, meant: str) -> bool:
    """A key may also have the wrong prefix, or none: "zone" for "topology.kubernetes.io/zone"."""
    same_name = typed.rpartition("/")[2] == meant.rpartition("/")[2]
    return typed != meant and (same_name or is_typo(typed, meant))


def value_meant(typed: str, known: Iterable[str]) -> str | None:
    return min((value for value in known if is_typo(typed, value)), default=None)
