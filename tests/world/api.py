"""The API server's part: plain objects with UIDs and versions, a watch, and a virtual clock."""

from datetime import UTC, datetime
from itertools import count

from tests.reference.objects import Cluster, key

EPOCH = datetime(2026, 1, 1, tzinfo=UTC).timestamp()


def seconds(timestamp):
    """On the world's clock."""
    return datetime.fromisoformat(timestamp).timestamp() - EPOCH


def merged(old, patch):
    """A JSON merge patch. Neither argument is changed."""
    if not isinstance(patch, dict):
        return patch
    new = dict(old) if isinstance(old, dict) else {}
    for field, value in patch.items():
        if value is None:
            new.pop(field, None)
        else:
            new[field] = merged(new.get(field), value)
    return new


class Api(Cluster):
    """Stored objects are never changed, only replaced."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.version = 0
        self.watchers = []  # each is called with the old object and the new; one may be None
        self._uids = count(1)

    def timestamp(self, later=0):
        return f"{datetime.fromtimestamp(EPOCH + self.now + later, UTC):%Y-%m-%dT%H:%M:%SZ}"

    def latest(self, obj):
        """The object as it is now, or None if it is gone or another has its name."""
        found = self.objects[obj["kind"]].get(key(obj))
        return found if found and found["metadata"]["uid"] == obj["metadata"]["uid"] else None

    def create(self, obj):
        assert key(obj) not in self.objects[obj["kind"]], f"{key(obj)} exists"
        identity = {"uid": f"uid-{next(self._uids)}", "creationTimestamp": self.timestamp()}
        return self._store(None, obj | {"metadata": identity | obj["metadata"]})

    def patch(self, obj, patch):
        old = self.objects[obj["kind"]][key(obj)]
        new = merged(old, patch)
        return old if new == old else self._store(old, new)

    def delete(self, obj):
        if old := self.latest(obj):
            self.remove(old)
            self._announce(old, None)

    def _store(self, old, new):
        new = merged(new, {"metadata": {"resourceVersion": str(self.version + 1)}})
        self.put(new)
        self._announce(old, new)
        return new

    def _announce(self, old, new):
        self.version += 1
        for watcher in self.watchers:
            watcher(old, new)
