-- One exchange between the leader and its queues: apply its moves, then pop a batch.
--
-- A pod's ticket sorts in queue order and ends with its UID. It is in exactly one of active,
-- backoff, unschedulable and inflight. `early` is the part of backoff that an idle leader may
-- take ahead of time. In all three waiting sets, the score is the end of the pod's backoff.

local lock, active, backoff, early, unschedulable, inflight, pods, sequence, decisions, times =
  unpack(KEYS)
local token, moves, count, take_early = ARGV[1], cjson.decode(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
local decided, decision_limit, decision_ms = cjson.decode(ARGV[5]), tonumber(ARGV[6]), ARGV[7]

if redis.call('GET', lock) ~= token then return false end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function uid_of(ticket) return string.match(ticket, '[^:]*$') end

local function remove(ticket)
  if redis.call('SREM', inflight, ticket) == 1 then return end
  for _, queue in ipairs({active, backoff, early, unschedulable}) do
    redis.call('ZREM', queue, ticket)
  end
end

local function retry_at(ticket, due)
  if due <= now then
    redis.call('ZADD', active, 0, ticket)
  else
    redis.call('ZADD', backoff, due, ticket)
    redis.call('ZADD', early, due, ticket)
  end
end

for _, move in ipairs(moves) do
  local verb, ticket, delay, history = unpack(move)
  if verb == 'wake' then
    local due = redis.call('ZSCORE', unschedulable, ticket)
    if due then
      redis.call('ZREM', unschedulable, ticket)
      retry_at(ticket, tonumber(due))
    end
  else
    remove(ticket)
    if verb == 'drop' then
      redis.call('HDEL', pods, uid_of(ticket))
    elseif verb == 'add' or verb == 'hold' then
      redis.call('HSETNX', pods, uid_of(ticket), history)
    else
      redis.call('HSET', pods, uid_of(ticket), history)
    end
    if verb == 'add' then redis.call('ZADD', active, 0, ticket)
    elseif verb == 'hold' or verb == 'wait' then redis.call('SADD', inflight, ticket)
    elseif verb == 'retry' then retry_at(ticket, now + delay)
    elseif verb == 'fail' then redis.call('ZADD', backoff, now + delay, ticket)
    elseif verb == 'park' then redis.call('ZADD', unschedulable, now + delay, ticket)
    end
  end
end

local function forget(uid)
  redis.call('HDEL', decisions, uid)
  redis.call('ZREM', times, uid)
end

for _, entry in ipairs(decided) do
  local uid, decision = unpack(entry)
  if decision == '' then
    forget(uid)
  else
    redis.call('HSET', decisions, uid, decision)
    redis.call('ZADD', times, now, uid)
  end
end
local surplus = math.max(
  redis.call('ZCARD', times) - decision_limit, redis.call('ZCOUNT', times, 0, now - decision_ms))
if surplus > 0 then
  for _, uid in ipairs(redis.call('ZRANGE', times, 0, math.min(surplus, 1000) - 1)) do forget(uid) end
end

local function promote(queue, due, limit)
  for _, ticket in ipairs(redis.call('ZRANGE', queue, 0, due, 'BYSCORE', 'LIMIT', 0, limit)) do
    redis.call('ZREM', backoff, ticket)
    redis.call('ZREM', early, ticket)
    redis.call('ZADD', active, 0, ticket)
  end
end

local batch = {}
if count > 0 then
  promote(early, now, 1000)
  -- Pods that keep failing are older than the rest and would fill every batch. They get a share.
  promote(backoff, now, redis.call('ZCARD', active) == 0 and count or math.ceil(count / 8))
  if take_early == '1' and redis.call('ZCARD', active) == 0 then promote(early, '+inf', count) end
  local popped = redis.call('ZPOPMIN', active, count)
  for i = 1, #popped, 2 do
    redis.call('SADD', inflight, popped[i])
    batch[#batch + 1] = {popped[i], redis.call('HGET', pods, uid_of(popped[i])) or ''}
  end
end

local next_due = redis.call('ZRANGE', backoff, 0, 0, 'WITHSCORES')[2]
return {
  redis.call('INCR', sequence),
  redis.call('ZCARD', active), redis.call('ZCARD', backoff), redis.call('ZCARD', unschedulable),
  redis.call('SCARD', inflight), redis.call('ZCARD', early),
  next_due and math.max(0, next_due - now) or -1,
  batch,
}
