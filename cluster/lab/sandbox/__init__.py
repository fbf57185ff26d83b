"""Real servers on loopback, and the tools to fill and watch them."""

from cluster.lab.sandbox.sandbox import Sandbox

__all__ = ["Sandbox"]
