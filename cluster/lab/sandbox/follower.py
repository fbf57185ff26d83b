"""Lists and watches one kind on a thread, across restarts of the API server."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from cluster.lab.sandbox.api import Api, ApiError, Object

log = logging.getLogger(__name__)


class Follower:
    """Calls `changed(object)` and `gone(uid)`, in the order of the server's history.

    If `changed` fails on a request of its own, it is called again with the same object.
    """

    def __init__(
        self,
        api: Api,
        kind: str,
        changed: Callable[[Object], None],
        gone: Callable[[str], None] = lambda uid: None,
        field_selector: str | None = None,
    ) -> None:
        self._api = api
        self._kind = kind
        self._changed = changed
        self._gone = gone
        self._selector = field_selector
        self._uids: set[str] = set()
        self._version: str | None = None
        self._stopped = threading.Event()
        self.listed = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._run, name=f"follow-{self._kind}", daemon=True).start()
        self.listed.wait()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                if self._version is None:
                    self._list()
                self._watch()
            except (ApiError, ConnectionError) as error:
                log.info("following %s: %s", self._kind, error)
                if isinstance(error, ApiError) and error.status in (410, 504):
                    self._version = None
                self._stopped.wait(0.3)

    def _list(self) -> None:
        items, version = self._api.snapshot(self._kind, fieldSelector=self._selector)
        present = {item["metadata"]["uid"] for item in items}
        for uid in self._uids - present:
            self._gone(uid)
        self._uids = present
        for item in items:
            self._changed(item)
        self._version = version
        self.listed.set()

    def _watch(self) -> None:
        for change, obj in self._api.watch(
            self._kind, None, self._version, fieldSelector=self._selector, allowWatchBookmarks=True
        ):
            if self._stopped.is_set():
                return
            if change == "DELETED":
                self._uids.discard(obj["metadata"]["uid"])
                self._gone(obj["metadata"]["uid"])
            elif change != "BOOKMARK":
                self._uids.add(obj["metadata"]["uid"])
                self._changed(obj)
            self._version = obj["metadata"]["resourceVersion"]
