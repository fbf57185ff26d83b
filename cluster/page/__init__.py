"""The read-only status page that every replica serves."""

from cluster.page.server import Source, application
from cluster.page.waits import Waits

__all__ = ["Source", "Waits", "application"]
