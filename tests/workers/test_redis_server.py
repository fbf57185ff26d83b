import pytest

from workers.redis.address import RedisAddress
from workers.redis.server import UnsupportedRedis, check


@pytest.fixture
def hello(shared_redis):
    with RedisAddress.parse(shared_redis.redis_url).client(10) as client:
        return client.execute_command("HELLO")


@pytest.mark.parametrize(
    ("version", "warns"), [("7.0.15", True), ("7.1.0", True), ("7.2.0", False), ("10.0.1", False)]
)
def test_a_version_that_works_but_is_not_supported_gets_a_warning(hello, version, warns):
    assert (version in (check(hello | {b"version": version.encode()}) or "")) == warns


@pytest.mark.parametrize(
    ("difference", "cause"),
    [
        ({b"version": b"6.2.14"}, "its version is 6.2.14"),
        ({b"mode": b"cluster"}, "Redis Cluster"),
        ({b"mode": b"sentinel"}, "sentinel://"),
    ],
)
def test_a_server_that_cannot_work_is_refused(hello, difference, cause):
    assert check(hello) is None
    with pytest.raises(UnsupportedRedis, match=cause):
        check(hello | difference)
