"""The read-only status page that every replica serves."""

from cluster.observe.page.server import Source, application

__all__ = ["Source", "application"]
