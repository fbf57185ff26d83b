"""The election's lock: redis-py's, plus a subscription that shows Redis the holder is alive."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import redis
import redis.exceptions

from cluster.coordination.election import Holder, LockUnavailable
from workers.redis.address import is_demotion
from workers.redis.keys import Keys
from workers.runtime.outage import Outage, describe

RELEASED = "released"
STEP_DOWN = "step-down "

_log = logging.getLogger("berth")
_TRY_PUBSUB_EVERY = 30.0
_VERIFY_SUBSCRIPTION_EVERY = 1.0

# KEYS: the lock. ARGV: the prefix of the holders' channels (empty without pub/sub), the token to
# evict. With flags declared, a demoted master refuses the script, so a standby leaves it too.
_INSPECT = """#!lua flags=allow-oom
local token = redis.call('GET', KEYS[1])
if not token then return false end
if ARGV[1] == '' then return {token, 0, redis.call('PTTL', KEYS[1])} end
local channel = ARGV[1] .. (string.match(token, '^(.*)%.') or '')
local connected = redis.call('PUBSUB', 'NUMSUB', channel)[2]
if connected == 0 and token == ARGV[2] then
  redis.call('DEL', KEYS[1])
  return false
end
return {token, connected, redis.call('PTTL', KEYS[1])}
"""


class RedisLock:
    """Used from one thread only. Any thread may read `failure` and `warning`.

    If Redis denies pub/sub, the lock still works: a dead holder is then replaced when it expires.
    """

    def __init__(
        self,
        client: redis.Redis,
        keys: Keys,
        candidate: str,
        ttl: float,
        outage: Outage,
        vetoed: Callable[[], bool] = lambda: False,
    ) -> None:
        """While `vetoed`, this Redis is not ours to use, and counts as unreachable."""
        self._vetoed = vetoed
        self.failure = ""  # why the last request failed, if it did
        self.warning = ""
        self._redis = client
        self._keys = keys
        self._channels = (keys.alive + candidate, keys.election)
        self._outage = outage
        self._lock = client.lock(keys.lock, timeout=ttl, blocking=False, thread_local=False)
        self._inspect = client.register_script(_INSPECT)
        self._subscription: Any = None
        self._subscribe_at = self._verify_at = self._retry_at = 0.0
        self._pause_after_refusal = min(ttl / 4, 1.0)
        self._pause_in_an_outage = min(ttl / 8, 0.25)

    def inspect(self, evict: str) -> Holder | None:
        with self._connected():
            channels = self._keys.alive if self._subscription else ""
            found = self._inspect([self._keys.lock], [channels, evict])
        self.failure = ""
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
            self._lock.reacquire()
            self.failure = ""
            return True
        return False

    def release(self, token: str) -> None:
        with self._connected(), contextlib.suppress(redis.exceptions.LockError):
            self._lock.do_release(token)
            with contextlib.suppress(redis.exceptions.NoPermissionError):  # standbys also poll
                self._redis.publish(self._keys.election, RELEASED)

    def listen(self, timeout: float) -> str:
        """The next message on the election channel, or nothing."""
        with self._connected():
            if self._subscription is None:
                time.sleep(timeout)
                return ""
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
        if time.monotonic() < self._retry_at or self._vetoed():
            raise LockUnavailable
        try:
            if self._subscription is None and time.monotonic() >= self._subscribe_at:
                self._subscribe()
            elif self._subscription and time.monotonic() >= self._verify_at:
                self._verify_subscription()
            yield
        except (redis.RedisError, OSError) as error:
            if self.failure:  # asking three Sentinels at every poll would cost a leader its pace
                self._retry_at = time.monotonic() + self._pause_in_an_outage
            self.failure = describe(error)
            self._outage.failed(error)
            self.close()
            refused = isinstance(error, redis.ResponseError | redis.AuthenticationError)
            if refused and not is_demotion(error):
                self._retry_at = time.monotonic() + self._pause_after_refusal
            raise LockUnavailable from error

    def _verify_subscription(self) -> None:
        """It has a connection of its own, which a demoted master would serve without complaint."""
        self._verify_at = time.monotonic() + _VERIFY_SUBSCRIPTION_EVERY
        [(_, subscribers)] = self._redis.pubsub_numsub(self._channels[0])
        if not subscribers:
            raise redis.ConnectionError("the election's subscription is not on the master")

    def _subscribe(self) -> None:
        try:
            self._redis.pubsub_numsub()  # `inspect` will need it
            self._subscription = self._redis.pubsub()
            self._subscription.subscribe(*self._channels)
            for _ in self._channels:
                self._subscription.parse_response()
        except redis.exceptions.NoPermissionError as error:
            self.close()
            self._subscribe_at = time.monotonic() + _TRY_PUBSUB_EVERY
            warning = (
                "Redis denies pub/sub, so a dead leader is replaced only when its lock expires, "
                f"and berth step-down does not work: {describe(error)}"
            )
            if not self.warning:
                _log.warning("%s.", warning)
            self.warning = warning
        else:
            self.warning = ""
