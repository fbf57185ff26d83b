"""The kubelet's end of `kubectl exec`: the API server passes the client's WebSocket on to it."""

import asyncio
import json
import ssl
import threading
from contextlib import contextmanager

from aiohttp import web

from cluster.lab.sandbox.credentials import Credentials
from tests.containers.engine import ENGINE

# Otherwise the API server would turn the WebSocket into SPDY, which no Python library serves.
API_SERVER_FLAGS = ["--feature-gates=TranslateStreamCloseWebsocketRequests=false"]
_STDOUT, _STDERR, _STATUS = b"\1", b"\2", b"\3"


@contextmanager
def serving(address, directory, find_container):
    """Yields its port. `find_container` takes a pod's name and a container's."""

    async def execute(request):
        container = find_container(request.match_info["pod"], request.match_info["container"])
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        command = [ENGINE, "exec", container.id, *request.query.getall("command")]
        process = await asyncio.create_subprocess_exec(*command, **pipes)
        stdout, stderr = await process.communicate()
        for message in (_STDOUT + stdout, _STDERR + stderr, _STATUS + _status(process.returncode)):
            await socket.send_bytes(message)
        await socket.close()
        return socket

    async def start():
        await runner.setup()
        await web.TCPSite(runner, address, 0, ssl_context=tls).start()

    credentials, tls = Credentials(directory), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(credentials.certificate, credentials.key)
    app = web.Application()
    app.router.add_get("/exec/{namespace}/{pod}/{container}", execute)
    runner, loop = web.AppRunner(app), asyncio.new_event_loop()
    loop.run_until_complete(start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield runner.addresses[0][1]
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _status(code):
    causes = [{"reason": "ExitCode", "message": str(code)}]
    failed = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
    return json.dumps(failed if code else {"status": "Success"}).encode()
