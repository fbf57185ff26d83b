"""Reads which pods an installation has in Redis, without the scheduler's own client."""

import re
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import redis
from redis.sentinel import Sentinel

from cluster.lab.audit.source import AuditError

_KEYS = ("active", "backoff", "unschedulable", "inflight", "pods")
_UID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Queues:
    def __init__(self, url: str, scheduler_name: str) -> None:
        self._prefix = f"berth:{{{scheduler_name}}}:v1:"
        try:
            self._redis = _connect(url)
        except (ValueError, TypeError):  # their messages can quote the password
            raise AuditError("--redis is not a redis[s]:// or sentinel[s]:// URL") from None

    def read(self) -> dict[str, str]:
        """For each pod's UID, the first key that holds it."""
        found: dict[str, str] = {}
        try:
            for name in _KEYS:
                for member in self._members(self._prefix + name):
                    uids = _UID.findall(member)
                    uid = uids[-1] if uids else member
                    found.setdefault(uid.decode(errors="replace"), self._prefix + name)
        except (redis.RedisError, TypeError) as error:
            raise AuditError(f"cannot read the queues in Redis: {error}") from None
        return found

    def close(self) -> None:
        self._redis.close()

    def _members(self, key: str) -> list[bytes]:
        match self._redis.type(key):
            case b"zset":
                return [member for member, _ in self._redis.zscan_iter(key, count=5000)]
            case b"hash":
                return [field for field, _ in self._redis.hscan_iter(key, count=5000)]
            case b"set":
                return list(self._redis.sscan_iter(key, count=5000))
        return []


def _connect(url: str) -> redis.Redis:
    parts = urlsplit(url)
    if parts.scheme not in ("sentinel", "sentinels"):
        return redis.Redis.from_url(url, socket_timeout=5)
    credentials, _, hosts = parts.netloc.rpartition("@")
    user, _, password = map(unquote, credentials.partition(":"))
    master, _, database = parts.path.lstrip("/").partition("/")
    query = dict(parse_qsl(parts.query))
    login = {name: query.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    shared: dict[str, Any] = {"socket_timeout": 5, "ssl": parts.scheme == "sentinels", **query}
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    sentinel = Sentinel(
        [(address.hostname or "", address.port or 26379) for address in addresses],
        sentinel_kwargs=shared | login,
    )
    client: redis.Redis = sentinel.master_for(
        master, db=int(database or 0), username=user or None, password=password or None, **shared
    )
    return client
