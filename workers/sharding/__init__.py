"""Keeps the workers' copies of node shards in step with the leader, and carries their answers."""

from workers.sharding.replica import Handled, ShardReplica
from workers.sharding.sender import ShardSender
from workers.sharding.wire import WireError
from workers.sharding.work import WorkItem

__all__ = ["Handled", "ShardReplica", "ShardSender", "WireError", "WorkItem"]
