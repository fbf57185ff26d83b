"""The read-only status page that every replica serves."""

from cluster.observe.page.server import Source, application
from cluster.observe.page.waits import Waits

__all__ = ["Source", "Waits", "application"]
