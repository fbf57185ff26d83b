import asyncio
import ssl

import pytest
import typer

from cluster.cli import shared
from workers.redis.address import AddressError, RedisAddress


@pytest.mark.parametrize(
    ("url", "hosts", "master", "db", "username", "password"),
    [
        ("redis://cache", [("cache", 6379)], "", 0, None, None),
        (" redis://cache:7000/3\n", [("cache", 7000)], "", 3, None, None),
        ("redis://:s3cret@[::1]:7000/", [("::1", 7000)], "", 0, None, "s3cret"),
        ("rediss://berth:a%3Fb@cache", [("cache", 6379)], "", 0, "berth", "a?b"),
        ("redis://berth:a/b@c+#:@cache", [("cache", 6379)], "", 0, "berth", "a/b@c+#:"),
        ("sentinel://:pw@a,b:1/main/2", [("a", 26379), ("b", 1)], "main", 2, None, "pw"),
    ],
)
def test_reads(url, hosts, master, db, username, password):
    address = RedisAddress.parse(url)
    assert list(address.hosts) == hosts
    assert (address.master, address.db) == (master, db)
    assert (address.username, address.password) == (username, password)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3cret@cache:6379", "must start with redis://"),
        ("redis://:s3cret@", "HOST:PORT"),
        ("redis://:s3cret@cache:port", "HOST:PORT"),
        ("redis://:s3cret?x@cache", "%3F"),
        ("redis://:s3cret@cache/zero", "database"),
        ("redis://:s3cret@a,b", "several hosts"),
        ("sentinel://:s3cret@a,b", "names its master"),
        ("redis://cache?password=s3cret", "unknown option"),
        ("rediss://:s3cret@cache?ssl_cert_reqs=none", "unknown option"),
        ("rediss://:s3cret@cache?ssl_ca_certs=/no/such.pem", "/no/such.pem"),
    ],
)
def test_refuses_without_quoting_the_password(url, cause):
    with pytest.raises(AddressError, match=cause) as refusal:
        RedisAddress.parse(url)
    assert "s3cret" not in str(refusal.value)


def test_a_password_in_the_environment_needs_no_escaping(monkeypatch):
    monkeypatch.setenv("BERTH_REDIS_PASSWORD", "a?b%41")
    address = shared.redis_address("redis://berth:old@cache")
    assert (address.username, address.password) == ("berth", "a?b%41")


def test_the_url_may_be_in_a_file(tmp_path, capsys):
    path = tmp_path / "url"
    with pytest.raises(typer.Exit):
        shared.redis_address(f"file:{path}")
    assert f"cannot read the Redis URL from {path}: No such file" in capsys.readouterr().err
    path.write_text("redis://:s3cret@cache\n")
    assert shared.redis_address(f"file:{path}") == RedisAddress.parse("redis://:s3cret@cache")


def test_prints_no_secret():
    address = RedisAddress.parse("sentinel://me:s3cret@a,b/main?sentinel_password=s3cret")
    assert str(address) == "sentinel://a:26379,b:26379/main"
    assert "s3cret" not in repr(address)


def test_celery_checks_certificates_of_sentinels_and_masters():
    settings = RedisAddress.parse("sentinels://a/main").broker_settings(1)
    sentinels = settings["broker_transport_options"]["sentinel_kwargs"]
    for tls in (settings["broker_use_ssl"], sentinels):
        assert (tls["ssl_cert_reqs"], tls["ssl_check_hostname"]) == (ssl.CERT_REQUIRED, True)


@pytest.mark.parametrize("turns", range(1, 7))
def test_a_cancellation_is_never_lost_in_a_command(redis_sandbox, turns):
    """A term of leadership ends only when all its tasks do."""

    async def is_cancelled():
        async with RedisAddress.parse(redis_sandbox.redis_url).async_client(30) as client:
            await client.ping()
            task = asyncio.create_task(client.blpop(["empty"], 0.2))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            return task.cancelled()

    assert asyncio.run(is_cancelled())
