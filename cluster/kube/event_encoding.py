"""An Event in protobuf, which costs the API server less to read and to answer than JSON."""

from typing import Any

from cluster.kube import protobuf
from cluster.kube.decoding import Object
from workers.model.protobuf import define_messages

_EVENT: Any = define_messages(
    {
        "Event": "1 metadata Metadata, 2 eventTime MicroTime, 3 series Series,"
        " 4 reportingController string, 5 reportingInstance string, 6 action string,"
        " 7 reason string, 8 regarding Reference, 10 note string, 11 type string",
        "Metadata": "1 name string",
        "Series": "1 count int32, 2 lastObservedTime MicroTime",
        "Reference": "1 kind string, 2 namespace string, 3 name string, 4 uid string,"
        " 5 apiVersion string",
        "MicroTime": "1 seconds int64, 2 nanos int32",
    }
)["Event"]


def encode_event(event: Object) -> bytes:
    """From its JSON form, in which each time is a `micro_time`."""
    return protobuf.wrap(_EVENT(**event), "events.k8s.io/v1")


def micro_time(nanoseconds: int) -> Object:
    seconds, micros = divmod(nanoseconds // 1000, 1_000_000)
    return {"seconds": seconds, "nanos": 1000 * micros}
