"""The messages between a leader's `ShardSender` and a worker's `ShardReplica`.

A message is a four-byte tag that ends in the format's version, a CRC-32, and MessagePack.
"""

import statistics
import zlib
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct, field

from workers.engine.replies import Sparse, Values
from workers.model import HUGE, HostPort, Node
from workers.state.shards import SHARDS
from workers.state.table import Mask, NodeInfo, extremes

FORMAT = 2
MAX_BYTES = 256 * 2**20
_TAG = b"BRT"
_DTYPES = {1: "u1", 2: "<i2", 4: "<i4", 8: "<i8"}
_SAMPLES = 16
_BYTES_PER_EXCEPTION = 5  # where a plain value takes one

Count = Annotated[int, Meta(ge=0, le=HUGE)]
Value = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Shard = Annotated[int, Meta(ge=0, lt=SHARDS)]
M = TypeVar("M", bound="Message")


class WireError(ValueError):
    """A message is malformed, or in another version's format."""


class Message(Struct, array_like=True, gc=False, forbid_unknown_fields=True):
    pass


class NodeSums(Message):
    """The sums over one node's pods. They are absolute, so sending them twice does no harm."""

    node: str
    pods: Count
    nonzero_cpu: Count
    nonzero_memory: Count
    requested: dict[str, Count]
    ports: tuple[HostPort, ...]

    @classmethod
    def of(cls, info: NodeInfo) -> "NodeSums":
        requested = info.requested
        if max(requested.values(), default=0) > HUGE:
            requested = {name: min(HUGE, value) for name, value in requested.items()}
        cpu, memory = min(HUGE, info.nonzero_cpu), min(HUGE, info.nonzero_memory)
        return cls(info.node.name, info.pods, cpu, memory, requested, info.ports)


class StepSpec(Message):
    plugin: str
    is_filter: bool
    args: bytes


class Shortlisting(Message):
    """Asks for one pod's best nodes. Its queries are given by their positions in the request."""

    filters: list[Count]
    scores: list[tuple[Count, Count]]
    """With their weights."""
    tie_key: Value
    ahead: Count


class Request(Message, omit_defaults=True):
    sender: str
    sequence: Count
    base: Count
    """The request up to which the worker is known to hold the `kept` shards."""
    kept: frozenset[Shard]
    fresh: frozenset[Shard]
    """Shards that this request holds in full."""
    nodes: list[Node]
    usage: list[NodeSums]
    classes: Count
    steps: list[StepSpec]
    queries: list[tuple[Count, Raw]]
    """A position in `steps`, and that plugin's input."""
    in_full: Count
    """So many of the first queries want a value for each node. The rest only serve `shortlists`."""
    shortlists: list[Shortlisting]
    guards: dict[Count, list[list[Count]]] = field(default_factory=dict)
    """By position in `queries`: evaluate it only on nodes that pass one of these lists of them."""
    skipped: frozenset[Shard] = frozenset()
    """Shards to keep in sync but not to evaluate, because the leader does."""


class Exceptions(Struct, gc=False, forbid_unknown_fields=True):
    """A value that most nodes have, and the positions and values of the others."""

    common: Value
    count: Count
    positions: bytes
    values: bytes


class Listing(Message):
    """See `workers.engine.shortlist`."""

    ladders: list[tuple[list[Count], bool]]
    feasible: Count
    fits: bytes


class Reply(Message, omit_defaults=True):
    sender: str
    sequence: Count
    synced: bool
    """False if the worker lacks what the request builds on. It then has no results."""
    results: list[bytes | Value | Exceptions | list[str]]
    """For each query: a value per node in the order of names, one for all or most, or an error."""
    evaluated: dict[Count, bytes] = field(default_factory=dict)
    """For each guarded query, a bit for each node that has a value."""
    listings: list[Listing | str | None] = field(default_factory=list)
    """For each shortlist. A plugin's error, or None, leaves the worker's shards to the leader."""


_encoder = msgspec.msgpack.Encoder()


def encode(message: Message) -> bytes:
    body = _encoder.encode(message)
    return b"".join((_TAG, bytes([FORMAT]), zlib.crc32(body).to_bytes(4), body))


def decode(data: bytes, kind: type[M]) -> M:
    if not isinstance(data, bytes | bytearray | memoryview) or len(data) < 8 or data[:3] != _TAG:
        raise WireError("not a Berth message")
    if data[3] != FORMAT:
        raise WireError(f"the message is in format {data[3]}, and this version reads {FORMAT}")
    if len(data) > MAX_BYTES:
        raise WireError(f"the message is larger than {MAX_BYTES} bytes")
    body = memoryview(data)[8:]
    if zlib.crc32(body) != int.from_bytes(data[4:8]):
        raise WireError("the message is damaged: its checksum is wrong")
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise WireError(f"malformed {kind.__name__.lower()}: {error}") from None


def pack_values(values: np.ndarray[Any, Any]) -> bytes | int | Exceptions:
    """One number if all are equal, the exceptions if most are, else every value."""
    if not len(values):
        return 0
    common = int(statistics.mode(values[:: len(values) // _SAMPLES + 1].tolist()))
    differs = values != common
    count = int(np.count_nonzero(differs))
    if not count:
        return common
    if count * _BYTES_PER_EXCEPTION > len(values):
        return _pack(values)
    positions = differs.nonzero()[0]
    return Exceptions(common, count, _pack(positions), _pack(values.take(positions)))


def unpack_values(packed: bytes | int | Exceptions, count: int) -> Values:
    if isinstance(packed, int):
        return Sparse(packed)
    if isinstance(packed, bytes):
        return _unpack(packed, count)
    positions = _unpack(packed.positions, packed.count)
    low, high = extremes(positions)
    if low < 0 or high >= count:
        raise WireError(f"a value is for none of the {count} nodes")
    return Sparse(packed.common, positions, _unpack(packed.values, packed.count))


def _pack(values: np.ndarray[Any, Any]) -> bytes:
    """As the narrowest integers that hold them."""
    low, high = extremes(values)
    if low >= 0 and high < 256:
        return values.astype(_DTYPES[1]).tobytes()
    width = next(width for width in (2, 4, 8) if max(~low, high) < 1 << 8 * width - 1)
    return values.astype(_DTYPES[width]).tobytes()


def _unpack(data: bytes, count: int) -> np.ndarray[Any, Any]:
    width, rest = divmod(len(data), count) if count else (0, 0)
    if rest or width not in _DTYPES:
        raise WireError(f"{len(data)} bytes are not the values of {count} nodes")
    return np.frombuffer(data, _DTYPES[width])


def pack_mask(mask: Mask) -> bytes:
    return np.packbits(mask).tobytes()


def unpack_mask(data: bytes, count: int) -> Mask:
    if len(data) != (count + 7) // 8:
        raise WireError(f"{len(data)} bytes are not a bit for each of {count} nodes")
    return np.unpackbits(np.frombuffer(data, np.uint8), count=count).astype(np.bool_)
