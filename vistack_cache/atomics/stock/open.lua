-- Set the terms, and keep what was sold. Returns nothing if the hash was lost since `begin`.
local epoch, total, starts, ends, per_user, expires = unpack(ARGV)

if redis.call('HGET', key, 'epoch') ~= epoch then
  return false
end
redis.call('HSET', key, 'total', total, 'starts', starts, 'ends', ends, 'per_user', per_user)
return redis.call('PEXPIREAT', key, expires)
