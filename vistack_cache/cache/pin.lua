-- Return each version, making those that are missing, and keep them for at least ttl ms.
local server, salt, ttl = ARGV[1], ARGV[2], tonumber(ARGV[3])

local now = redis.call('TIME')
local new = string.format('%s%010d%06d%s', server, now[1], now[2], salt)

local versions = redis.call('MGET', unpack(KEYS))
for i, key in ipairs(KEYS) do
  local version = versions[i]
  -- One from an earlier run of the server may have been deleted since and come back with a snapshot.
  if not version or #version ~= #new or version:sub(1, #server) ~= server then
    redis.call('SET', key, new, 'PX', ttl)
    versions[i] = new
  elseif redis.call('PTTL', key) < ttl then
    redis.call('PEXPIRE', key, ttl)
  end
end
return versions
