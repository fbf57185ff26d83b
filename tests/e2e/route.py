"""The fault proxy, with more faults that only the end-to-end cases need."""

import re
from types import SimpleNamespace

from cluster.kube import protobuf
from cluster.lab.chaos.proxy import ApiRoute, Gate

_DELETE_POD = re.compile(rb"DELETE /api/v1/namespaces/[^/]+/pods/([^ ?]+)")
_EVICT_POD = re.compile(rb"POST /api/v1/namespaces/[^/]+/pods/([^/]+)/eviction")
_STATUS = protobuf._CLASSES["Status"](
    code=410, reason="Expired", message="too old resource version"
)
_ERROR = protobuf._CLASSES["WatchEvent"](type="ERROR", object={"raw": protobuf.wrap(_STATUS, "v1")})
_EXPIRED = _ERROR.ByteSize().to_bytes(4, "big") + _ERROR.SerializeToString()


class Route(ApiRoute):
    def __init__(self, network, sandbox):
        self.node_reads = Gate(network)
        self.group_watch = Gate(network)
        self.deletes = Gate(network)  # of pods. While it is closed, `deletes_let_by` more pass.
        self.deletes_let_by = 0
        self.deleted = []  # the names in those requests, held or not
        self.evicted = []  # the same for the Eviction API, whose requests `deletes` holds too
        self.hides_group_changes = False
        # The next pod events are replaced by the error that makes a client list again.
        self.expires_pod_watch = False
        super().__init__(network, sandbox.control_plane)

    def heal(self):
        self.loses_replies = self.expires_pod_watch = self.hides_group_changes = False
        self.bind_statuses.clear()
        self.deleted.clear()
        self.evicted.clear()
        for gate in (self.binds, self.pod_watch, self.node_reads, self.group_watch, self.deletes):
            gate.open()

    def hold_deletes(self, *, after):
        self.deletes_let_by = after
        self.deletes.close()

    async def _requests(self, from_client, *rest):
        async def read_head(separator):
            head = await from_client.readuntil(separator)
            if head.startswith(b"GET /api/v1/nodes"):
                await self.node_reads.passed()
            if b"/podgroups?" in head.partition(b"\r")[0]:
                await self.group_watch.passed()
            for request, names in ((_DELETE_POD, self.deleted), (_EVICT_POD, self.evicted)):
                if removal := request.match(head):
                    names.append(removal[1].decode())
                    self.deletes_let_by -= 1
                    if self.deletes_let_by < 0:
                        await self.deletes.passed()
            return head

        reader = SimpleNamespace(readuntil=read_head, readexactly=from_client.readexactly)
        await super()._requests(reader, *rest)

    async def _answers(self, from_server, to_client, exchange):
        def write(data):
            if self.hides_group_changes and b'"type":"MODIFIED"' in data and b"minMember" in data:
                raise ConnectionAbortedError
            if exchange.is_pod_watch and self.expires_pod_watch:
                self.expires_pod_watch = False
                to_client.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(_EXPIRED), _EXPIRED))
                raise ConnectionAbortedError
            to_client.write(data)

        writer = SimpleNamespace(write=write, drain=to_client.drain)
        await super()._answers(from_server, writer, exchange)
