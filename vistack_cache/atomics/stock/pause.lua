-- Pause (1) or resume (0). Returns nothing if there is no such stock.
local paused = ARGV[1]

return redis.call('EXISTS', key) == 1 and redis.call('HSET', key, 'paused', paused)
