"""What a load balancer in front of the API server may do to a write."""

import asyncio
import ssl

import pytest
import uvloop
from yarl import URL

from cluster.kube.write_pool import WritePool

CREATED = b"HTTP/1.1 201 Created\r\nContent-Length: 2\r\n\r\n{}"
HANG_UP, SILENCE = b"<hang up>", b""


def exchange(answers, path="/pods"):
    """Returns each outcome, the requests as received, and how many connections they took."""
    script, requests, connections = iter(answers), [], []

    async def serve(reader, writer):
        connections.append(writer)
        while head := await reader.read(2**16):
            requests.append(head)
            answer = next(script)
            writer.write(answer.removesuffix(HANG_UP))
            if answer.endswith(HANG_UP):
                break
        writer.close()

    async def scenario():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            url = URL(f"http://127.0.0.1:{port}/k8s/clusters/one")
            pool, outcomes = WritePool(url, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ""), []
            for answer in answers:
                try:
                    timeout = 0.2 if answer == SILENCE else 30
                    outcomes.append(await pool.send("POST", path, "", b"{}", timeout))
                except OSError as error:
                    outcomes.append(type(error))
            pool.close()
            return outcomes

    return uvloop.run(scenario()), requests, len(connections)


@pytest.mark.parametrize(
    ("answer", "outcome", "connections"),
    [
        pytest.param(CREATED, (201, "", b"{}"), 1, id="kept alive"),
        pytest.param(b"HTTP/1.1 100 Continue\r\n\r\n" + CREATED, (201, "", b"{}"), 1, id="interim"),
        pytest.param(
            b"HTTP/1.1 429 No\r\nretry-after: 3\r\nTransfer-Encoding: chunked\r\n\r\n"
            b"2\r\nto\r\n1\r\no\r\n0\r\n\r\n",
            (429, "3", b"too"),
            1,
            id="chunked",
        ),
        pytest.param(
            b"HTTP/1.1 201 Created\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
            (201, "", b""),
            2,
            id="asked to close",
        ),
        pytest.param(b"HTTP/1.0 502 Bad\r\n\r\nno" + HANG_UP, (502, "", b"no"), 2, id="no length"),
        pytest.param(HANG_UP, ConnectionResetError, 2, id="hung up"),
        pytest.param(b"SSH-2.0-OpenSSH\r\n", ConnectionError, 2, id="not HTTP"),
        pytest.param(SILENCE, TimeoutError, 2, id="silent"),
    ],
)
def test_the_next_write_gets_its_own_answer(answer, outcome, connections):
    outcomes, _, used = exchange([answer, CREATED])
    assert (outcomes, used) == ([outcome, (201, "", b"{}")], connections)


def test_a_name_stays_within_the_target_which_is_below_the_servers_path():
    _, (request,), _ = exchange([CREATED], "/a b\r\nX: é?timeout=34s")
    target = b"/k8s/clusters/one/a%20b%0D%0AX:%20%C3%A9?timeout=34s"
    assert request.startswith(b"POST " + target + b" HTTP/1.1\r\nHost: 127.0.0.1:")
