-- One exchange between the leader and its queues: apply its moves, end the backoffs that are due,
-- and hand out the front of activeQ's lanes. cluster/queue/store.py says what each part means.
--
-- In `active` a ticket's score is its lane, so each lane is sorted by the tickets themselves.
-- In the other sorted sets the score is the end of the unit's backoff.

local lock, active, backoff, early, unschedulable, inflight, pods, sequence, decisions, times =
  unpack(KEYS)
local token, commands, ask = ARGV[1], cjson.decode(ARGV[2]), cjson.decode(ARGV[3])

if redis.call('GET', lock) ~= token then return false end

for _, command in ipairs(commands) do
  command[2] = KEYS[command[2]]
  redis.call(unpack(command))
end

local surplus = math.max(
  redis.call('ZCARD', times) - ask.decisions_kept,
  redis.call('ZCOUNT', times, 0, ask.now - ask.decision_life))
if surplus > 0 then
  local uids = redis.call('ZRANGE', times, 0, math.min(surplus, 1000) - 1)
  redis.call('HDEL', decisions, unpack(uids))
  redis.call('ZREM', times, unpack(uids))
end

local promoted, lanes, listed = {}, ask.lanes, {}
for _, lane in ipairs(lanes) do listed[lane] = true end

local function promote(queue, due, limit)
  for _, ticket in ipairs(redis.call('ZRANGE', queue, '-inf', due, 'BYSCORE', 'LIMIT', 0, limit)) do
    local standing = redis.call('HGET', pods, string.match(ticket, '[^:]*$')) or ''
    local lane = string.match(standing, '"lane":(%d+)') or '0'
    redis.call('ZREM', backoff, ticket)
    redis.call('ZREM', early, ticket)
    redis.call('ZADD', active, lane, ticket)
    promoted[#promoted + 1] = ticket
    if not listed[lane] then listed[lane], lanes[#lanes + 1] = true, lane end
  end
end

if ask.count > 0 then
  promote(early, ask.now, ask.promoted_at_most)
  -- Units that keep failing are older than the rest, and would fill every batch.
  promote(backoff, ask.now, ask.idle and #promoted == 0 and ask.count or math.ceil(ask.count / 8))
  if ask.idle and ask.early_retry and #promoted == 0 then promote(early, '+inf', ask.count) end
end

local fronts = {}
for i, lane in ipairs(lanes) do
  fronts[i] = redis.call('ZRANGE', active, lane, lane, 'BYSCORE', 'LIMIT', 0, ask.depth)
end

return {
  redis.call('INCR', sequence),
  promoted,
  fronts,
  {
    redis.call('ZCARD', active), redis.call('ZCARD', backoff), redis.call('ZCARD', early),
    redis.call('ZCARD', unschedulable), redis.call('SCARD', inflight),
  },
  redis.call('ZRANGE', backoff, 0, 0, 'WITHSCORES')[2] or 'inf',
}
