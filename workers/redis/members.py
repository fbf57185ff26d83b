"""Who is running: a Redis hash whose entries lapse, by Redis's clock, unless announced again."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec

ANNOUNCE_EVERY = 0.5
LAPSE_MS = 3000

# KEYS: the hash. ARGV: id, entry, lapse in ms.
# Entries are few and small, and are needed most when Redis is full.
ANNOUNCE = """#!lua flags=allow-oom
local time = redis.call('TIME')
local deadline = time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[3]
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.0f ', deadline) .. ARGV[2])
"""

# KEYS: the hash. Removes the entries that have lapsed and returns the rest.
LIST = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local stored, live = redis.call('HGETALL', KEYS[1]), {}
for i = 1, #stored, 2 do
  local deadline, entry = string.match(stored[i + 1], '^(%d+) (.*)$')
  if deadline and tonumber(deadline) > now then
    live[#live + 1] = entry
  else
    redis.call('HDEL', KEYS[1], stored[i])
  end
end
return live
"""


class Member(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    version: str


class WorkerEntry(Member, frozen=True, kw_only=True):
    incarnation: str  # new with every process, since a restart empties its shards
    task_format: int
    plugins: dict[str, str] = msgspec.field(default_factory=dict)
    configuration: str = ""  # the fingerprint of its own --config; without one it takes any


M = TypeVar("M", bound=Member)


def decode(entries: Iterable[bytes], kind: type[M]) -> list[M]:
    """The entries by id, without any that this release cannot read."""
    members = []
    for entry in entries:
        try:
            members.append(msgspec.json.decode(entry, type=kind))
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
    return sorted(members, key=lambda member: member.id)
