-- Take units. Returns a refusal's name, or "new" or "repeated", the hold's time and what remains.
local token, user, units = ARGV[1], ARGV[2], tonumber(ARGV[3])

local total, starts, ends, per_user, paused, sold, held = unpack(
  redis.call('HMGET', key, 'total', 'starts', 'ends', 'per_user', 'paused', 'sold', 'u:' .. user)
)
if not total then
  return {'not open'}
end
local remaining = math.max(0, total - sold)

local _, its_units, its_user = hold_of(token)
if its_units > 0 then
  if its_units ~= units or its_user ~= user then
    return {'mismatch'}
  end
  -- The new time renews its grace, and stops the first caller's rollback from freeing units
  -- that this caller may be about to order.
  return {'repeated', set_hold(token, units, user), remaining}
end

if paused == '1' then
  return {'paused'}
elseif now < starts * 1000 then
  return {'early'}
elseif now >= ends * 1000 then
  return {'late'}
elseif units > remaining then
  return {'sold out'}
elseif per_user ~= '0' and (held or 0) + units > tonumber(per_user) then
  return {'over limit'}
end
return {'new', set_hold(token, units, user), remaining - units}
