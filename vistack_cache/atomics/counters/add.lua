-- Add to a row's count. A writer numbers its adds and makes one at a time, so the last number
-- that Redis has seen from it tells a repeat from a new one.
local pending, counters, writer = KEYS[1], KEYS[2], KEYS[3]
local counter, row, amount, number, writer_life, life = unpack(ARGV)

if tonumber(number) > tonumber(redis.call('GET', writer) or 0) then
  redis.call('HINCRBY', pending, row, amount)
  redis.call('SADD', counters, counter)
  redis.call('SET', writer, number, 'EX', writer_life)
  if life then
    redis.call('EXPIRE', pending, life)
    redis.call('EXPIRE', counters, life)
  end
end
