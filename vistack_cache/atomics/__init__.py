"""Operations for which Redis holds the truth for a while."""

from .counters.counter import BufferedCounter
from .duplicates.claims import idempotency
from .duplicates.decorator import idempotent
from .limits.decorator import rate_limit
from .limits.limit import RateLimit
from .limits.limiter import Result
from .stock.reservation import Reservation
from .stock.sale import Stock

__all__ = [
    "BufferedCounter",
    "RateLimit",
    "Reservation",
    "Result",
    "Stock",
    "idempotency",
    "idempotent",
    "rate_limit",
]
