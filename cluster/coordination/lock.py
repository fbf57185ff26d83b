"""The election's lock: redis-py's, plus a subscription that shows Redis the holder is alive."""

import contextlib
from collections.abc import Iterator
from typing import Any

import redis
import redis.exceptions

from cluster.coordination.election import Holder, LockUnavailable
from workers.keys import Keys
from workers.outage import Outage

RELEASED = "released"
STEP_DOWN = "step-down "

# KEYS: the lock. ARGV: the prefix of the holders' channels, the token to evict.
_INSPECT = """
local token = redis.call('GET', KEYS[1])
if not token then return false end
local channel = ARGV[1] .. (string.match(token, '^(.*)%.') or '')
local connected = redis.call('PUBSUB', 'NUMSUB', channel)[2]
if connected == 0 and token == ARGV[2] then
  redis.call('DEL', KEYS[1])
  return false
end
return {token, connected, redis.call('PTTL', KEYS[1])}
"""


class RedisLock:
    """Used from one thread only."""

    def __init__(
        self, client: redis.Redis, keys: Keys, candidate: str, ttl: float, outage: Outage
    ) -> None:
        self._redis = client
        self._keys = keys
        self._channels = (keys.alive + candidate, keys.election)
        self._outage = outage
        self._lock = client.lock(keys.lock, timeout=ttl, blocking=False, thread_local=False)
        self._inspect = client.register_script(_INSPECT)
        self._subscription: Any = None

    def inspect(self, evict: str) -> Holder | None:
        with self._connected():
            found = self._inspect([self._keys.lock], [self._keys.alive, evict])
        if not found:
            return None
        token, subscribers, ttl_ms = found
        return Holder(token.decode(errors="replace"), subscribers > 0, ttl_ms / 1000)

    def acquire(self, token: str) -> bool:
        with self._connected():
            return bool(self._lock.acquire(token=token))

    def renew(self, token: str) -> bool:
        with self._connected(), contextlib.suppress(redis.exceptions.LockError):
            self._lock.local.token = token.encode()
            return bool(self._lock.reacquire())
        return False

    def release(self, token: str) -> None:
        with self._connected(), contextlib.suppress(redis.exceptions.LockError):
            self._lock.do_release(token)
            self._redis.publish(self._keys.election, RELEASED)

    def listen(self, timeout: float) -> str:
        """The next message on the election channel, or nothing."""
        with self._connected():
            message = self._subscription.get_message(timeout=timeout)
        return message["data"].decode(errors="replace") if message else ""

    def close(self) -> None:
        if self._subscription:
            self._subscription.close()
        self._subscription = None
        self._redis.connection_pool.disconnect()

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        """Subscribes first, so that a holder never looks disconnected while it is not."""
        try:
            if self._subscription is None:
                self._subscription = self._redis.pubsub()
                self._subscription.subscribe(*self._channels)
                for _ in self._channels:
                    self._subscription.parse_response()
            yield
        except (redis.RedisError, OSError) as error:
            self._outage.failed(error)
            self.close()
            raise LockUnavailable from error
