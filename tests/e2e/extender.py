"""A scheduler extender on loopback, which records its requests and answers as a test says."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cluster.lab.sandbox import objects


class Extender:
    """`verbs` maps a path to a function of the request. A number is sent as the status."""

    def __init__(self, tls=None):
        self.verbs, self.requests = {}, []
        extender = self

        class Handler(BaseHTTPRequestHandler):
            disable_nagle_algorithm = True

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                extender.requests.append((self.path, request))
                reply = extender.verbs[self.path](request)
                body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                with suppress(OSError):  # the caller may have given up
                    self.send_response(reply if isinstance(reply, int) else 200)
                    self.send_header("Content-Length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def asked(self, path):
        return [request for asked, request in self.requests if asked == path]


def bind(api, request):
    """As real extenders do: change the pod, and bind it by UID alone."""
    name, namespace = request["PodName"], request["PodNamespace"]
    api.patch("Pod", name, {"metadata": {"annotations": {"bind-phase": "allocating"}}}, namespace)
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": name, "uid": request["PodUID"]},
        "target": {"kind": "Node", "name": request["Node"]},
    }
    api.request("POST", f"/api/v1/namespaces/{namespace}/pods/{name}/binding", binding)
    return {"error": ""}


def needing(name, resources, cpu=1, **fields):
    return objects.pod(name, cpu, resources=dict.fromkeys(resources, 1), **fields)
