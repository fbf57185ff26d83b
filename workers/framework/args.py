"""The base of plugins' arguments, as a KubeSchedulerConfiguration spells them."""

from typing import Annotated

from msgspec import Meta, Struct

Percent = Annotated[int, Meta(ge=0, le=100)]


class Args(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A plugin's `pluginConfig` entry. Subclass it; every field needs a default."""
