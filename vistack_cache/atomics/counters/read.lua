-- Where the rows in ARGV stand, all at one moment.
local pending, draining, batch, round = unpack(KEYS)

return {
  redis.call('GET', round),
  redis.call('HGET', batch, '#name'),
  redis.call('HMGET', pending, unpack(ARGV)),
  redis.call('HMGET', draining, unpack(ARGV)),
  redis.call('HMGET', batch, unpack(ARGV)),
}
