"""Each switch of the fault proxy does what a chaos run takes it to do."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import redis

from cluster.lab.chaos.proxy import ApiRoute, Network, RedisRoute, Service
from cluster.lab.sandbox import Sandbox, objects
from cluster.lab.sandbox.api import Api, ApiError
from cluster.lab.sandbox.processes import HOST
from cluster.lab.sandbox.waiting import wait_until


@pytest.fixture
def network():
    with Network() as network:
        yield network


@pytest.fixture
def route(network, sandbox):
    sandbox.api.create(objects.pod("p"))
    return ApiRoute(network, sandbox.control_plane)


@pytest.fixture
def proxied(route, sandbox):
    api = Api(route.url, sandbox.api.token, sandbox.api.tls)
    api.get("Pod", "p")
    return api


def test_time_in_which_the_thread_is_held_up_counts_as_a_stall(network):
    network.loop.call_soon_threadsafe(time.sleep, 0.3)
    wait_until(lambda: network.stalled >= 0.2)


def test_a_held_bind_lands_after_its_sender_has_gone(route, sandbox):
    body = '{"metadata": {"name": "p"}, "target": {"name": "n"}}'
    route.binds.close()
    connection = socket.create_connection((HOST, urlsplit(route.url).port))
    with sandbox.api.tls.wrap_socket(connection, server_hostname=HOST) as sender:
        sender.sendall(
            "POST /api/v1/namespaces/default/pods/p/binding HTTP/1.1\r\nHost: sandbox\r\n"
            f"Authorization: Bearer {sandbox.control_plane.credentials.token}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
    wait_until(lambda: route.in_flight == ["p"])
    assert "nodeName" not in sandbox.api.get("Pod", "p")["spec"]
    route.binds.open()
    wait_until(lambda: route.bind_statuses == {201: 1})
    assert sandbox.wait_bound("p") == "n"


def test_a_bind_whose_reply_is_lost_takes_effect(route, proxied, sandbox):
    route.loses_replies = True
    with pytest.raises(ConnectionError):
        proxied.bind("p", "n")
    assert sandbox.wait_bound("p") == "n"


def test_refusals_hit_some_requests_and_not_all(route, proxied):
    def status():
        try:
            return proxied.get("Pod", "p") and 200
        except ApiError as error:
            return error.status

    route.refusal = 429
    assert {status() for _ in range(20)} == {200, 429}


def test_a_stalled_watch_loses_nothing_and_stalls_nothing_else(route, proxied):
    events, delivered = proxied.watch("Pod"), threading.Event()
    next(events)
    route.pod_watch.close()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(next, events)
        waiting.add_done_callback(lambda _: delivered.set())
        proxied.bind("p", "n")
        early = delivered.wait(0.2)
        route.pod_watch.open()
        assert waiting.result()[1]["spec"]["nodeName"] == "n"
    assert not early


def test_what_is_sent_during_a_cut_arrives_when_it_heals(network, sandbox):
    servers = sandbox.redis_servers
    route = RedisRoute(network, servers.servers, ())
    route.link.close()
    with redis.Redis(HOST, route.ports[servers.master_port()]) as client:
        with ThreadPoolExecutor(1) as thread:
            sent = thread.submit(client.set, "key", "late")
            with pytest.raises(TimeoutError):
                sent.result(0.2)
            before = servers.client().get("key")
            route.link.open()
        assert (before, servers.client().get("key")) == (None, b"late")


def test_after_a_switch_open_connections_stay_on_the_demoted_redis(network):
    with Sandbox(kubernetes=False) as one, Sandbox(kubernetes=False) as other:
        old, new = one.redis_servers.master_port(), other.redis_servers.master_port()
        other.redis_servers.client().replicaof(HOST, old)
        service = Service(network, old)
        with redis.Redis(HOST, service.port) as before, redis.Redis(HOST, service.port) as after:
            before.set("key", "kept")
            one.redis_servers.hand_over(old, new)
            service.target = new
            with pytest.raises(redis.ReadOnlyError):
                before.set("key", "refused")
            assert after.set("key", "new", get=True) == b"kept"
