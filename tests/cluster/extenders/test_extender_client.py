"""Which failures of a call leave it in doubt, and whom TLS trusts."""

import asyncio
import socket
import ssl
import threading

import pytest

from cluster.extenders.client import ExtenderClient, ExtenderError
from cluster.lab.sandbox.credentials import Credentials
from tests.e2e.extender import Extender as Server
from workers.framework.extenders import Extender, ExtenderTLS


def post(url, timeout=30, **tls):
    async def call():
        client = ExtenderClient(Extender(url_prefix=url, timeout=timeout, tls=ExtenderTLS(**tls)))
        try:
            return await client.post("verb", {})
        finally:
            await client.close()

    return asyncio.run(call())


def failure(url, saying, **options):
    with pytest.raises(ExtenderError, match=saying) as raised:
        post(url, **options)
    return raised.value


@pytest.mark.parametrize(
    ("reply", "saying", "in_doubt"),
    [
        pytest.param(404, "code 404", False, id="404"),
        pytest.param(504, "code 504", True, id="504"),
        pytest.param(202, "code 202", True, id="202"),
        pytest.param(b" " * 17 * 2**20, "over the limit", True, id="too long"),
    ],
)
def test_only_a_200_of_bounded_size_succeeds(reply, saying, in_doubt):
    with Server() as server:
        server.verbs["/verb"] = lambda request: reply
        assert failure(server.url, saying).in_doubt == in_doubt


def test_silence_is_in_doubt_and_a_refused_connection_is_not():
    release = threading.Event()
    with Server() as server, socket.socket() as closed:
        server.verbs["/verb"] = lambda request: release.wait(30)
        assert failure(server.url, "no answer in time", timeout=0.1).in_doubt
        release.set()
        closed.bind(("127.0.0.1", 0))
        assert not failure(f"http://127.0.0.1:{closed.getsockname()[1]}", "connect").in_doubt


def test_the_server_is_verified_unless_insecure(tmp_path):
    keys, other = Credentials(tmp_path / "a", ["gpus.example"]), Credentials(tmp_path / "b")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(keys.certificate, keys.key)
    authority = keys.certificate.read_bytes()
    with Server(tls) as server:
        server.verbs["/verb"] = lambda request: {}
        assert post(server.url, insecure=True) == b"{}"
        assert post(server.url, ca_data=authority, server_name="gpus.example") == b"{}"
        failure(server.url, "mismatch", ca_data=authority, server_name="other.example")
        failure(server.url, "verify failed", ca_file=str(other.certificate))
        failure(server.url, "verify failed")
        failure(server.url, "tlsConfig .* No such file", ca_file=str(tmp_path / "absent"))
