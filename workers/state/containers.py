"""Dictionaries that drop a key with its last use, so that ever-new keys leave nothing behind."""

from collections.abc import Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T", bound=Hashable)


class SetsByKey(dict[K, set[T]]):
    def add(self, key: K, member: T) -> None:
        if (members := self.get(key)) is None:
            self[key] = {member}
        else:
            members.add(member)

    def remove(self, key: K, member: T) -> None:
        if (members := self.get(key)) is not None:
            members.discard(member)
            if not members:
                del self[key]


def add_count(counts: dict[K, int], key: K, amount: int) -> None:
    if total := counts.get(key, 0) + amount:
        counts[key] = total
    else:
        counts.pop(key, None)
