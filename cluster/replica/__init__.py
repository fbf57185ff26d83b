"""One `berth run` process: it always watches, stands by, and leads when elected."""

from cluster.replica.roles import Replica

__all__ = ["Replica"]
