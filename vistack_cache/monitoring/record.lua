-- Add one process's new counts to everybody's, once however often they are sent.
local receipt, processes, families, totals, period, minutes = unpack(KEYS)
local process, number, now, minute = ARGV[1], ARGV[2], tonumber(ARGV[3]), ARGV[4]
local is_last, batch, counters = ARGV[5] == '1', cjson.decode(ARGV[6]), cjson.decode(ARGV[7])
local most_families, other = tonumber(ARGV[8]), ARGV[9]
local HOUR, DAY = 3600, 86400

-- The first write is one that a full server refuses, and with it the whole script.
local is_new = redis.call('GETSET', receipt, number) ~= number
redis.call('ZADD', processes, now, process)
redis.call('ZREMRANGEBYSCORE', processes, '-inf', now - HOUR)
if is_last then
  redis.call('DEL', receipt)
  redis.call('ZREM', processes, process)
end

-- Families that nobody uses any more make room for new ones.
for _, family in ipairs(redis.call('ZRANGEBYSCORE', families, '-inf', now - DAY, 'LIMIT', 0, 50)) do
  redis.call('ZREM', families, family)
  for _, counter in ipairs(counters) do
    redis.call('HDEL', totals, counter .. ' ' .. family)
  end
end

for _, item in ipairs(is_new and batch or {}) do
  local family, bounded, amounts = unpack(item)
  if bounded and not redis.call('ZSCORE', families, family)
    and redis.call('ZCARD', families) >= most_families then
    family = other
  end
  redis.call('ZADD', families, now, family)
  for counter, amount in pairs(amounts) do
    redis.call('HINCRBYFLOAT', totals, counter .. ' ' .. family, amount)
    redis.call('HINCRBYFLOAT', period, counter .. ' ' .. family, amount)
    redis.call('HINCRBYFLOAT', minutes, counter .. ' ' .. minute, amount)
  end
end

for _, key in ipairs({receipt, processes, period, minutes}) do redis.call('EXPIRE', key, 2 * HOUR) end
for _, key in ipairs({families, totals}) do redis.call('EXPIRE', key, DAY) end
