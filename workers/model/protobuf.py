"""Protobuf classes for the few fields that Berth needs of another project's messages."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def define_messages(messages: Mapping[str, str]) -> dict[str, Any]:
    """Each field is given as its number, name and type, with a star if it is repeated.

    Protobuf carries along the fields that are not named.
    """
    file = descriptor_pb2.FileDescriptorProto(name="messages.proto")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, name, declared in map(str.split, filter(None, fields.split(","))):
            field = message.field.add(name=name, number=int(number))
            kind = declared.removeprefix("*")
            field.label = field.LABEL_OPTIONAL if kind == declared else field.LABEL_REPEATED
            if kind in messages:
                field.type_name = kind
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages
    }
