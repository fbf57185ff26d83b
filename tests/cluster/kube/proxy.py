"""A proxy on loopback that leads to one port, whatever it is asked for."""

import base64
import contextlib
import select
import socket
import socketserver
import threading

PASSWORD = "p@ss:s3cret"
USER_INFO = "me:p%40ss%3As3cret"


class Proxy(socketserver.ThreadingTCPServer):
    """It speaks one of http, https and socks5, and wants the password."""

    daemon_threads = True

    def __init__(self, scheme, port, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheme, self.target, self.tls = scheme, ("127.0.0.1", port), tls
        self.url = f"{scheme}://{USER_INFO}@127.0.0.1:{self.server_address[1]}"
        self.tunnels = 0
        self.hangs_up = False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        if proxy.hangs_up:
            return
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if proxy.scheme == "https":
                client = stack.enter_context(proxy.tls.wrap_socket(client, server_side=True))
            if _socks(client) if proxy.scheme == "socks5" else _connect(client):
                proxy.tunnels += 1
                _relay(client, stack.enter_context(socket.create_connection(proxy.target)))


def _connect(client):
    request = client.recv(4096)
    known = (
        request.startswith(b"CONNECT") and base64.b64encode(b"me:" + PASSWORD.encode()) in request
    )
    client.sendall(b"HTTP/1.1 %b\r\n\r\n" % (b"200 OK" if known else b"407 Who are you"))
    return known


def _socks(client):
    if not client.recv(4096).startswith(b"\x05"):
        return False
    client.sendall(b"\x05\x02")  # by name and password
    known = client.recv(4096).endswith(PASSWORD.encode())
    client.sendall(b"\x01\x00" if known else b"\x01\x01")
    if known:
        client.recv(4096)
        client.sendall(b"\x05\x00\x00\x01" + bytes(6))
    return known


def _relay(one, other):
    while True:
        for source in select.select([one, other], [], [])[0]:
            if not (data := source.recv(65536)):
                return
            (other if source is one else one).sendall(data)
