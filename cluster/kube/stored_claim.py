"""A ResourceClaim as the API server stores it, and merge patches of that form.

The server keeps drivers' parameters as their author spelt them, and refuses a write that alters a
byte of them. Its own patching respells them, as does its JSON. Only protobuf leaves them alone.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from cluster.kube import decoding, protobuf
from workers.model.protobuf import define_messages

API_VERSION = "resource.k8s.io/v1"

# Every field that a write may change, under its name in JSON. A map is a list of entries.
_CLAIM = define_messages(
    {
        "ResourceClaim": "1 metadata Metadata, 2 spec Spec, 3 status Status",
        "Metadata": "1 name string, 5 uid string, 6 resourceVersion string, 11 labels *TextEntry,"
        " 12 annotations *TextEntry, 13 ownerReferences *Owner, 14 finalizers *string",
        "Owner": "1 kind string, 3 name string, 4 uid string, 5 apiVersion string,"
        " 6 controller bool, 7 blockOwnerDeletion bool",
        "Spec": "1 devices Asked",
        "Asked": "3 config *AskedConfig",
        "AskedConfig": "2 inline Config",
        "Config": "1 opaque Opaque",
        "Opaque": "1 driver string, 2 parameters Json",
        "Status": "1 allocation Allocation, 2 reservedFor *Consumer, 4 devices *DeviceStatus",
        "Consumer": "1 apiGroup string, 3 resource string, 4 name string, 5 uid string",
        "Allocation": "1 devices Given, 3 nodeSelector NodeSelector, 5 allocationTimestamp Time",
        "Given": "1 results *Result, 2 config *GivenConfig",
        "GivenConfig": "1 source string, 2 requests *string, 3 inline Config",
        "Result": "1 request string, 2 driver string, 3 pool string, 4 device string,"
        " 5 adminAccess bool, 6 tolerations *Toleration, 7 bindingConditions *string,"
        " 8 bindingFailureConditions *string, 9 shareID string,"
        " 10 consumedCapacity *QuantityEntry, 11 skipNodeOperations *string",
        "Toleration": "1 key string, 2 operator string, 3 value string, 4 effect string,"
        " 5 tolerationSeconds int64",
        "NodeSelector": "1 nodeSelectorTerms *Term",
        "Term": "1 matchExpressions *Requirement, 2 matchFields *Requirement",
        "Requirement": "1 key string, 2 operator string, 3 values *string",
        "DeviceStatus": "1 driver string, 2 pool string, 3 device string, 4 conditions *Condition,"
        " 5 data Json, 6 networkData Network, 7 shareID string",
        "Condition": "1 type string, 2 status string, 3 observedGeneration int64,"
        " 4 lastTransitionTime Time, 5 reason string, 6 message string",
        "Network": "1 interfaceName string, 2 ips *string, 3 hardwareAddress string",
        "TextEntry": "1 key string, 2 value string",
        "QuantityEntry": "1 key string, 2 value Quantity",
        "Json": "1 raw bytes",
        "Quantity": "1 text string",
        "Time": "1 seconds int64",
    }
)["ResourceClaim"]


class StoredClaim:
    def __init__(self, body: bytes) -> None:
        """ValueError if it is not a claim."""
        self._claim = protobuf.unwrap(body, _CLAIM)
        metadata = self._claim.metadata
        self.name: str = metadata.name
        self.identity = {"uid": metadata.uid, "resourceVersion": metadata.resourceVersion}
        # So that an allocation's copy of the claim's parameters is exact.
        own = (entry.inline.opaque.parameters.raw for entry in self._claim.spec.devices.config)
        self._spellings = {msgspec.json.encode(decoding.decode(raw)): raw for raw in own if raw}

    def patched(self, changes: Mapping[str, Any]) -> bytes:
        """The body of a PUT. ValueError or TypeError if the changes do not fit a claim."""
        self._merge(self._claim, changes)
        return protobuf.wrap(self._claim, API_VERSION)

    def _merge(self, message: Any, value: Any) -> None:
        message.SetInParent()
        match message.DESCRIPTOR.name:
            case "Json":
                compact = msgspec.json.encode(value)
                message.raw = self._spellings.get(compact, compact)
            case "Quantity":
                message.text = str(value)
            case "Time":
                message.seconds = int(datetime.fromisoformat(value).timestamp())
            case _:
                for name, part in dict(value).items():
                    self._set(message, name, part)

    def _set(self, message: Any, name: str, value: Any) -> None:
        fields = message.DESCRIPTOR.fields_by_name
        if name not in fields:
            if "inline" not in fields:
                raise ValueError(f"Berth cannot write the field {name}")
            self._set(message.inline, name, value)
        elif value is None:
            message.ClearField(name)
        elif fields[name].is_repeated:
            self._set_many(getattr(message, name), fields[name].message_type, value)
        elif fields[name].message_type:
            self._merge(getattr(message, name), value)
        else:
            setattr(message, name, value)

    def _set_many(self, items: Any, item_type: Any, value: Any) -> None:
        """A merge patch replaces a list whole, and a map key by key."""
        if item_type is None:
            items[:] = value
            return
        if item_type.name.endswith("Entry"):
            changes = dict(value)
            for entry in [entry for entry in items if entry.key in changes]:
                items.remove(entry)
            value = [{"key": key, "value": new} for key, new in changes.items() if new is not None]
        else:
            del items[:]
        for each in value:
            self._merge(items.add(), each)
