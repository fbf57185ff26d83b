"""What a leader says about itself in the Lease, beside the commit log. Safety does not use it."""

import zlib
from functools import lru_cache

import msgspec

_MAX_PACKED = 2048  # bytes; the notice goes with every write of the commit log


class Notice(msgspec.Struct, frozen=True, omit_defaults=True):
    """Release 0.2 drops it with its first write. So a Lease without one is not being renewed."""

    duration: float
    """The holder is gone if the Lease stays as it is for this many seconds."""
    released: bool = False
    without_redis: str = ""  # why, while the holder leads without it
    default_profile: bool = False  # it has no --config
    configuration: bytes = b""  # its --config, packed, unless that is long
    replica: msgspec.Raw = msgspec.Raw(b"null")  # a short form of its entry in Redis

    @property
    def config_text(self) -> str | None:
        """Empty if the holder has no --config, and None if the Lease does not have it."""
        return unpacked(self.configuration) or ("" if self.default_profile else None)


@lru_cache(maxsize=1)
def packed(configuration: str) -> bytes:
    compressed = zlib.compress(configuration.encode()) if configuration else b""
    return compressed if len(compressed) <= _MAX_PACKED else b""


def unpacked(configuration: bytes) -> str:
    """Empty if it cannot be read: whoever may write the Lease may have put anything there."""
    try:
        return zlib.decompress(configuration[:_MAX_PACKED]).decode()
    except (zlib.error, UnicodeDecodeError):
        return ""
