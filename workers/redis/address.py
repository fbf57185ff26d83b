"""One Redis URL, turned into settings for redis-py and for Celery's broker.

The two libraries read URLs differently (kombu skips certificate checks on a bare `rediss://`),
so neither is given the user's URL.
"""

import asyncio
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff
from redis.exceptions import MasterDownError, ReadOnlyError

# scheme: (through Sentinel, over TLS)
_SCHEMES = {
    "redis": (False, False),
    "rediss": (False, True),
    "sentinel": (True, False),
    "sentinels": (True, True),
}
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_LOGIN = ("sentinel_username", "sentinel_password")


class AddressError(ValueError):
    """The URL cannot be used. The message never quotes it, since it may hold a password."""


def is_demotion(error: Exception) -> bool:
    """Whether the server that answered is a replica.

    After a failover behind one address, open connections still lead to the old master, and only a
    new one finds its successor. redis-py reconnects by itself only under Sentinel.
    """
    return isinstance(error, ReadOnlyError | MasterDownError)


class _Redis(redis.Redis):
    def parse_response(self, connection: Any, command_name: Any, **options: Any) -> Any:
        try:
            return super().parse_response(connection, command_name, **options)  # type: ignore[no-untyped-call]
        except redis.ResponseError as error:
            if is_demotion(error):
                connection.disconnect()
            raise


class _AsyncRedis(redis.asyncio.Redis):
    async def parse_response(self, connection: Any, command_name: Any, **options: Any) -> Any:
        try:
            return await super().parse_response(connection, command_name, **options)
        except redis.ResponseError as error:
            if is_demotion(error):
                await connection.disconnect(nowait=True)
            raise

    async def execute_command(self, *args: Any, **options: Any) -> Any:
        """redis-py sends through `wait_for`, which before Python 3.12 can swallow a cancel."""
        task = asyncio.current_task()
        assert task is not None
        requests = task.cancelling()
        try:
            return await super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        finally:
            if task.cancelling() > requests:
                raise asyncio.CancelledError


@dataclass(frozen=True)
class RedisAddress:
    scheme: str
    hosts: tuple[tuple[str, int], ...]
    master: str = ""
    db: int = 0
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    options: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        scheme, _, rest = url.strip().partition("://")
        if scheme not in _SCHEMES:
            raise AddressError(
                "the Redis URL must start with redis://, rediss://, sentinel:// or sentinels://"
            )
        sentinel, tls = _SCHEMES[scheme]
        rest, _, query = rest.partition("?")
        login, _, location = rest.rpartition("@")
        username, _, password = login.partition(":")
        hosts, *path = location.rstrip("/").split("/")
        if sentinel and not path:
            raise AddressError("a Sentinel URL names its master: sentinel://HOST:26379/MASTER")
        if not sentinel and "," in hosts:
            raise AddressError("only a sentinel:// URL may list several hosts")
        master = unquote(path.pop(0)) if sentinel else ""
        if len(path) > 1 or (path and not path[0].isdecimal()):
            raise AddressError("the Redis URL's database must be a number, as in redis://HOST/0")
        return cls(
            scheme=scheme,
            hosts=tuple(_host(part, 26379 if sentinel else 6379) for part in hosts.split(",")),
            master=master,
            db=int(path[0]) if path else 0,
            username=unquote(username) or None,
            password=unquote(password) or None,
            options=_options(query, sentinel=sentinel, tls=tls),
        )

    def __str__(self) -> str:
        """Safe for logs: no user, password or options."""
        hosts = ",".join(_join(*host) for host in self.hosts)
        return f"{self.scheme}://{hosts}" + (f"/{self.master}" if self.master else "")

    def client(self, timeout: float) -> redis.Redis:
        """A client that never retries by itself: a hidden retry can outlast the lock."""
        retry = redis.retry.Retry(NoBackoff(), 0)
        client: redis.Redis = self._connect(redis, _Redis, timeout, retry)
        return client

    def async_client(self, timeout: float) -> redis.asyncio.Redis:
        retry = redis.asyncio.retry.Retry(NoBackoff(), 0)
        client: redis.asyncio.Redis = self._connect(redis.asyncio, _AsyncRedis, timeout, retry)
        return client

    def broker_settings(self, timeout: float) -> dict[str, Any]:
        """Celery settings that reach the same server in the same way."""
        login = ""
        if self.username or self.password:
            login = f"{quote(self.username or '', safe='')}:{quote(self.password or '', safe='')}@"
        scheme = "sentinel" if self.master else "redis"
        transport = _timeouts(timeout)
        if self.master:
            transport |= {"master_name": self.master, "sentinel_kwargs": self._sentinel(timeout)}
        tls = {name: value for name, value in self._tls().items() if name != "ssl"}
        urls = ";".join(f"{scheme}://{login}{_join(*host)}/{self.db}" for host in self.hosts)
        return {
            # Unlike broker_url, these two are not overridden by CELERY_BROKER_URL.
            "broker_read_url": urls,
            "broker_write_url": urls,
            "broker_use_ssl": tls or False,
            "broker_transport_options": transport,
        }

    def _connect(self, library: Any, client: Any, timeout: float, retry: Any) -> Any:
        settings = _timeouts(timeout) | self._tls()
        settings |= {"db": self.db, "username": self.username, "password": self.password}
        if not self.master:
            host, port = self.hosts[0]
            return client(host=host, port=port, retry=retry, **settings)
        asking = self._sentinel(timeout) | {"retry": retry}
        sentinels = library.Sentinel(list(self.hosts), sentinel_kwargs=asking)
        return sentinels.master_for(self.master, client, retry=retry, **settings)

    def _sentinel(self, timeout: float) -> dict[str, Any]:
        login = {name.removeprefix("sentinel_"): self.options.get(name) for name in _SENTINEL_LOGIN}
        return _timeouts(timeout) | self._tls() | login

    def _tls(self) -> dict[str, Any]:
        if not _SCHEMES[self.scheme][1]:
            return {}
        files = {name: self.options[name] for name in _TLS_FILES if name in self.options}
        return {"ssl": True, "ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True} | files


def _timeouts(seconds: float) -> dict[str, Any]:
    return {"socket_timeout": seconds, "socket_connect_timeout": seconds, "socket_keepalive": True}


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _host(text: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname:
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise AddressError(
        "the Redis URL has no valid HOST:PORT (a ? in the password must be written %3F)"
    )


def _options(query: str, *, sentinel: bool, tls: bool) -> dict[str, str]:
    allowed = (_TLS_FILES if tls else ()) + (_SENTINEL_LOGIN if sentinel else ())
    options = dict(parse_qsl(query.replace("+", "%2B"), keep_blank_values=True))
    if tls and options.get("ssl_cert_reqs", "").lower() in ("required", "cert_required"):
        del options["ssl_cert_reqs"]  # the only mode there is
    if options.keys() - allowed:
        raise AddressError(
            f"the Redis URL has an unknown option; its scheme takes {', '.join(allowed) or 'none'}"
        )
    for name in _TLS_FILES:
        if name in options and not Path(options[name]).is_file():
            raise AddressError(f"the Redis URL's {name} is not a file: {options[name]}")
    return options
