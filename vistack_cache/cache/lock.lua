-- Take each lock that is free. Returns 1 for those that the owner now holds.
local owner, ttl = ARGV[1], ARGV[2]

local held = {}
for i, key in ipairs(KEYS) do
  -- Below zero means missing, or without a TTL and so no lock of ours.
  if redis.call('PTTL', key) < 0 then
    redis.call('SET', key, owner, 'PX', ttl)
    held[i] = 1
  else
    held[i] = redis.pcall('GET', key) == owner and 1 or 0
  end
end
return held
