"""Parts of the Lease for records whose number and lifetime tenants decide."""

from collections import Counter
from collections.abc import Hashable, Iterable


class Share:
    """A namespace may hold only as much as it leaves free, so others always find some room."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._by_namespace: Counter[str] = Counter()
        self._records: dict[Hashable, tuple[str, int]] = {}

    def has_room(self, namespace: str, size: int, without: Iterable[Hashable] = ()) -> bool:
        """If those records were given back first."""
        held, free = self._by_namespace[namespace], self._free
        for owner, freed in map(self._records.__getitem__, without):
            held, free = held - freed * (owner == namespace), free + freed
        return held + size <= free - size

    def take(self, record: Hashable, namespace: str, size: int) -> None:
        """An earlier leader's record takes its room whether or not there is any."""
        self._records[record] = namespace, size
        self._by_namespace[namespace] += size
        self._free -= size

    def give_back(self, record: Hashable) -> None:
        namespace, size = self._records.pop(record)
        self._free += size
        self._by_namespace[namespace] -= size
        if not self._by_namespace[namespace]:
            del self._by_namespace[namespace]
