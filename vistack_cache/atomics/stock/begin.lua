-- Begin a reconcile. Returns the time and the epoch, which tells this hash from a later one.
-- Given an epoch and a life, make the hash if it is missing.
local epoch, life = ARGV[1], ARGV[2]

if epoch and redis.call('EXISTS', key) == 0 then
  redis.call('HSET', key, 'epoch', epoch, 'sold', 0)
  redis.call('PEXPIRE', key, life)
end
return {now, redis.call('HGET', key, 'epoch')}
