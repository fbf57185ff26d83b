"""The read-only status page that every replica serves."""

from cluster.page.server import Source, application
from cluster.page.story import Stories
from cluster.page.waits import Waits

__all__ = ["Source", "Stories", "Waits", "application"]
