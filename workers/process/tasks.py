"""The envelopes of the workers' one Celery task.

There is no result backend, whose waits are rounded up to a second. A worker pushes its reply to
a Redis list that the leader blocks on.
"""

import msgspec

TASK_FORMAT = 4
EVALUATE = "berth.evaluate"
REPLY_LIFE_SECONDS = 30


class Task(msgspec.Struct, frozen=True):
    format: int
    token: str  # the leader's term, which names the list to reply to
    number: int
    traceparent: str
    request: bytes  # for workers.sharding.ShardReplica


class Reply(msgspec.Struct, frozen=True):
    number: int
    answer: bytes = b""  # for workers.sharding.ShardSender
    error: str = ""
    seconds: float = 0.0  # that the worker took, by which the leader sizes its tasks
