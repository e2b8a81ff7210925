-- Free a token's units. Given a time, only if nobody has touched the hold since then.
local token, only_from = ARGV[1], tonumber(ARGV[2])

-- An unknown token is marked too: a reconcile under way may be about to restore it.
if redis.call('EXISTS', key) == 1 and (not only_from or only_from == hold_of(token)) then
  set_hold(token, 0, '')
end
