-- Return the name of the batch to flush, cutting a new one if there is none, and whether that
-- began a round. Returns nothing when all is flushed.
local pending, draining, batch, round, counters = unpack(KEYS)
local counter, name, size, may_begin, round_life = unpack(ARGV)

local unfinished = redis.call('HGET', batch, '#name')
if unfinished then
  return {unfinished, 0}
end

local began = 0
if redis.call('EXISTS', draining) == 0 then
  if redis.call('EXISTS', pending) == 0 then
    redis.call('SREM', counters, counter)
    return false
  elseif may_begin ~= '1' then
    return false
  end
  redis.call('RENAME', pending, draining)
  redis.call('SET', round, name, 'EX', round_life)
  began = 1
end

local counts, rows = redis.call('HRANDFIELD', draining, size, 'WITHVALUES'), {}
for i = 1, #counts, 2 do
  rows[#rows + 1] = counts[i]
end
-- Deleting first lets the script go on in a Redis that is full.
redis.call('HDEL', draining, unpack(rows))
redis.call('HSET', batch, '#name', name, unpack(counts))
return {name, began}
