"""What Berth asks of a Redis server."""

from collections.abc import Mapping

_OLDEST_USABLE = (7, 0)  # the first whose scripts take flags
_OLDEST_SUPPORTED = (7, 2)

# It writes nothing, but Redis refuses it whenever it would refuse a write.
TRY_WRITE = "#!lua\nreturn 1"


class UnsupportedRedis(Exception):
    """No amount of retrying would make this server work."""


def check(hello: Mapping[bytes, bytes]) -> str | None:
    """Judge a server by its answer to HELLO, which no ACL can deny. Returns a warning, if any."""
    if hello[b"mode"] == b"cluster":
        raise UnsupportedRedis("it is a Redis Cluster, for which Celery has no transport")
    if hello[b"mode"] == b"sentinel":
        raise UnsupportedRedis("it is a Sentinel, so write its URL as sentinel://HOST:PORT/MASTER")
    version = hello[b"version"].decode()
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < _OLDEST_USABLE:
        raise UnsupportedRedis(f"its version is {version}, and Berth needs 7.2 or later")
    if release < _OLDEST_SUPPORTED:
        return f"Berth supports Redis 7.2 and later; this server is {version}"
    return None
