-- Move rows of this batch, named after it in ARGV, back to what is pending.
local pending, batch = KEYS[1], KEYS[2]
local name = ARGV[1]

if redis.call('HGET', batch, '#name') == name then
  for i = 2, #ARGV do
    local amount = redis.call('HGET', batch, ARGV[i])
    if amount then
      redis.call('HINCRBY', pending, ARGV[i], amount)
      redis.call('HDEL', batch, ARGV[i])
    end
  end
end
