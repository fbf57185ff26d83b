"""Finding the word that somebody meant to type."""

from collections.abc import Collection
from difflib import SequenceMatcher
from string import digits

_MOST_KNOWN = 256
"""More values than this are generated names, not words that people type."""
_WITHOUT_DIGITS = str.maketrans("", "", digits)


def is_typo(typed: str, meant: str, most_letters: int = 2) -> bool:
    """Whether two words differ only in case, or by a letter or two."""
    if typed.translate(_WITHOUT_DIGITS) == meant.translate(_WITHOUT_DIGITS):
        return False  # node-17 is another node than node-18
    typed, meant = typed.lower(), meant.lower()
    allowed = min(most_letters, len(meant) // 3)
    if abs(len(typed) - len(meant)) > allowed or len(set(typed) ^ set(meant)) > 2 * allowed:
        return False
    kept = sum(block.size for block in SequenceMatcher(a=typed, b=meant).get_matching_blocks())
    return max(len(typed), len(meant)) - kept <= allowed


def is_typo_of_key(typed: str, meant: str) -> bool:
    """A key may also have the wrong prefix, or none: "zone" for "topology.kubernetes.io/zone"."""
    same_name = typed.rpartition("/")[2] == meant.rpartition("/")[2]
    return typed != meant and (same_name or is_typo(typed, meant))


def value_meant(typed: str, known: Collection[str], most_letters: int = 2) -> str | None:
    if len(known) > _MOST_KNOWN:
        return None
    return min((value for value in known if is_typo(typed, value, most_letters)), default=None)
