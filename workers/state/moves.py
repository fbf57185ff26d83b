"""What plugins may know of the moves that this leader has made."""

from collections import deque

_REMEMBERED_FOR = 3600.0


class MoveLog:
    def __init__(self) -> None:
        self.under_way = False
        self.seniority: dict[str, float] = {}
        """By the UID of each replacement, when the pod that it replaces was bound."""
        self.left_out_until: dict[str, float] = {}
        """By UID, the pods of plans that were given up."""
        self._times: deque[float] = deque()

    def count(self, now: float) -> None:
        self._times.append(now)

    def in_the_last_hour(self, now: float) -> int:
        while self._times and self._times[0] <= now - _REMEMBERED_FOR:
            self._times.popleft()
        return len(self._times)

    def forget(self, uid: str) -> None:
        self.seniority.pop(uid, None)
        self.left_out_until.pop(uid, None)
