-- Set holds that are older than `before`, given as token, units, user, token, ...
-- Returns the change in units sold, or nothing if the hash was lost meanwhile.
local epoch, before = ARGV[1], tonumber(ARGV[2])

if redis.call('HGET', key, 'epoch') ~= epoch then
  return false
end
local drift = 0
for i = 3, #ARGV, 3 do
  local token, units, user = ARGV[i], tonumber(ARGV[i + 1]), ARGV[i + 2]
  local since, old_units, old_user = hold_of(token)
  if since < before and (units ~= old_units or user ~= old_user) then
    set_hold(token, units, user)
    drift = drift + units - old_units
  end
end
return drift
