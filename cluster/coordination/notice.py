"""What a leader says about itself in the Lease, beside the commit log. Safety does not use it."""

import msgspec


class Notice(msgspec.Struct, frozen=True, omit_defaults=True):
    """Release 0.2 drops it with its first write. So a Lease without one is not being renewed."""

    duration: float
    """The holder is gone if the Lease stays as it is for this many seconds."""
    released: bool = False
    without_redis: str = ""  # why, while the holder leads without it
    default_profile: bool = False  # it has no --config
    replica: msgspec.Raw = msgspec.Raw(b"null")  # a short form of its entry in Redis
