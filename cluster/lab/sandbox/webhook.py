"""A validating admission webhook on loopback, which is as slow or as strict as it is told to be."""

import asyncio
import base64
import contextlib
import socket
import ssl
import threading
import uuid
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

from aiohttp import web

from cluster.lab.sandbox.api import Object
from cluster.lab.sandbox.processes import HOST
from cluster.lab.sandbox.sandbox import Sandbox
from cluster.lab.sandbox.waiting import wait_until

_KIND = "ValidatingWebhookConfiguration"


@dataclass
class Webhook:
    """In force from entering to leaving. `delay` and `refusal` may be changed meanwhile."""

    sandbox: Sandbox
    resources: Sequence[str]  # of the core group, such as "pods/binding"
    _: KW_ONLY
    operations: Sequence[str] = ("CREATE", "UPDATE")
    namespaces: Sequence[str] = ()  # none means all
    labels: dict[str, str] | None = None  # of the objects that it reviews; a Binding has none
    delay: float = 0.0
    refusal: str = ""  # the message to refuse with; none admits
    names: Sequence[str] = ()  # of the objects to refuse; none means all
    timeout: int = 30  # how long the API server waits, and 30 s is the most that it allows
    fail_open: bool = False

    def __enter__(self) -> Self:
        self.reviewed: list[Object] = []  # the request of each AdmissionReview, as it arrives
        self.holding = 0  # how many are waiting out the delay
        self._name = f"webhook-{uuid.uuid4().hex[:8]}"
        self._probes = 0
        self._released = asyncio.Event()
        self._stopped = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        with contextlib.ExitStack() as stack:
            stack.callback(self._loop.close)
            listener = stack.enter_context(socket.create_server((HOST, 0), backlog=4096))
            thread = threading.Thread(
                target=self._loop.run_until_complete, args=[self._serve(listener)], daemon=True
            )
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._stopped.set)
            self.sandbox.api.create(self._configuration(listener.getsockname()[1]))
            stack.callback(self._uninstall)
            wait_until(self._is_called, "the API server to call the webhook")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
        self._stack.close()

    def release(self) -> None:
        """Answer the reviews that are being held, and hold no more."""
        self.delay = 0.0
        self._loop.call_soon_threadsafe(self._end_delays)

    def _end_delays(self) -> None:
        self._released.set()
        self._released = asyncio.Event()

    def _uninstall(self) -> None:
        self.sandbox.api.delete(_KIND, self._name)
        wait_until(lambda: not self._is_called(), "the API server to forget the webhook")

    def _is_called(self) -> bool:
        """The API server learns of a configuration by a watch, so only a request can tell."""
        before = self._probes
        metadata = {"name": self._name, "labels": {self._name: "probe"}}
        probe = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}
        self.sandbox.api.create(probe, dryRun="All")
        return self._probes > before

    def _configuration(self, port: int) -> Object:
        authority = self.sandbox.control_plane.credentials.certificate.read_bytes()

        def webhook(path: str, resources: Sequence[str], operations: Sequence[str]) -> Object:
            rule = {"resources": list(resources), "operations": list(operations)}
            return {
                "name": f"{path}.berth.example.com",
                "clientConfig": {
                    "url": f"https://{HOST}:{port}/{path}",
                    "caBundle": base64.b64encode(authority).decode(),
                },
                "rules": [rule | {"apiGroups": [""], "apiVersions": ["v1"]}],
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "timeoutSeconds": self.timeout,
            }

        review = webhook("review", self.resources, self.operations)
        review["failurePolicy"] = "Ignore" if self.fail_open else "Fail"
        review["objectSelector"] = {"matchLabels": self.labels}
        if self.namespaces:
            names = {
                "key": "kubernetes.io/metadata.name",
                "operator": "In",
                "values": list(self.namespaces),
            }
            review["namespaceSelector"] = {"matchExpressions": [names]}
        probe = webhook("probe", ["configmaps"], ["CREATE"])
        probe["objectSelector"] = {"matchLabels": {self._name: "probe"}}
        return {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": _KIND,
            "metadata": {"name": self._name},
            "webhooks": [review, probe],
        }

    async def _serve(self, listener: socket.socket) -> None:
        credentials = self.sandbox.control_plane.credentials
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(credentials.certificate, credentials.key)
        application = web.Application(client_max_size=16 << 20)
        application.router.add_post("/review", self._review)
        application.router.add_post("/probe", self._probe)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=tls, backlog=4096).start()
        await self._stopped.wait()
        await runner.cleanup()

    async def _review(self, request: web.Request) -> web.Response:
        asked = (await request.json())["request"]
        self.reviewed.append(asked)
        self.holding += 1
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._released.wait(), self.delay)
        finally:
            self.holding -= 1
        is_meant = not self.names or asked.get("name") in self.names
        return _answer(asked, self.refusal if is_meant else "")

    async def _probe(self, request: web.Request) -> web.Response:
        self._probes += 1
        return _answer((await request.json())["request"], refusal="")


def _answer(asked: Object, refusal: str) -> web.Response:
    response = {"uid": asked["uid"], "allowed": not refusal, "status": {"message": refusal}}
    return web.json_response(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )
