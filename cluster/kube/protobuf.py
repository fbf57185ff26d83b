"""The envelope of the API server's protobuf encoding, and the Status of a refusal in it."""

from typing import Any

from google.protobuf.message import DecodeError

from cluster.kube.decoding import Object
from workers.model.protobuf import define_messages

MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
MAGIC = b"k8s\0"

_CLASSES = define_messages(
    {
        "Envelope": "1 type Type, 2 raw bytes",
        "Type": "1 apiVersion string, 2 kind string",
        "Status": "3 message string, 4 reason string, 5 details Details",
        "Details": "1 name string",
    }
)


def unwrap(body: bytes, message_class: Any) -> Any:
    """ValueError unless it holds the kind that the class is named after."""
    kind = message_class.DESCRIPTOR.name
    try:
        envelope = _CLASSES["Envelope"].FromString(body.removeprefix(MAGIC))
        if envelope.type.kind == kind:
            return message_class.FromString(envelope.raw)
    except DecodeError:
        pass
    raise ValueError(f"the answer is not a {kind} in protobuf")


def wrap(message: Any, api_version: str) -> bytes:
    named = {"apiVersion": api_version, "kind": message.DESCRIPTOR.name}
    envelope = _CLASSES["Envelope"](type=named, raw=message.SerializeToString())
    return MAGIC + bytes(envelope.SerializeToString())


def decode_status(body: bytes) -> Object:
    status = unwrap(body, _CLASSES["Status"])
    details = {"name": status.details.name}
    return {"message": status.message, "reason": status.reason, "details": details}
