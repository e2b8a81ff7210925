-- Release the locks that are still the owner's.
local owner = ARGV[1]

for i, holder in ipairs(redis.call('MGET', unpack(KEYS))) do
  if holder == owner then
    redis.call('DEL', KEYS[i])
  end
end
