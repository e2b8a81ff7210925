-- Delete the batch, unless another flusher has already replaced it.
local batch, name = KEYS[1], ARGV[1]

if redis.call('HGET', batch, '#name') == name then
  redis.call('DEL', batch)
end
