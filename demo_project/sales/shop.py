"""A flash sale. Redis turns the crowd away, and the database has the last word."""

from datetime import timedelta
from functools import partial
from math import ceil
from uuid import UUID, uuid4

from django.db import IntegrityError, transaction
from django.db.models import F
from django.utils import timezone

from vistack_cache import cached_get_or_load
from vistack_cache.atomics import RateLimit, Stock, idempotency
from vistack_cache.exceptions import OffSale, Rejected

from .models import Inventory, Order, Sale

attempts = RateLimit("orders", "5/10s")


class TooFast(Rejected):
    def __init__(self, retry_after: float) -> None:
        self.retry_after = ceil(retry_after)
        super().__init__(f"Too many attempts. Try again in {self.retry_after} s.")


class RefusedByDatabase(Rejected):
    pass


def place_order(sale: Sale, buyer: str, request_id: UUID) -> Order:
    """Sell one unit. Raises a kind of ``Rejected``, or ``Unavailable`` while Redis is away."""
    attempt = attempts.hit(buyer)
    if not attempt.allowed:
        raise TooFast(attempt.retry_after)

    token = f"{buyer}:{request_id}"
    with idempotency(f"order:{token}", ttl=900):  # Rejected frees the key for another try.
        try:
            # A transaction, whose rollback puts the unit back on sale.
            with stock_of(sale).reserve(buyer, token=token):
                return record_order(sale, buyer, token, units=1)
        except IntegrityError as error:
            stock_of(sale).reconcile(partial(orders_of, sale))
            raise RefusedByDatabase(
                "Redis offered a unit, but a constraint refused the order. "
                "The stock has been recounted from the orders."
            ) from error


def record_order(sale: Sale, buyer: str, token: str, units: int) -> Order:
    Inventory.objects.filter(sale=sale).update(units=F("units") - units)
    return Order.objects.create(sale=sale, buyer=buyer, token=token, units=units)


def current_sale() -> Sale | None:
    return cached_get_or_load("sale:current", lambda: Sale.objects.latest("starts"))


def stock_of(sale: Sale) -> Stock:
    return Stock(f"sale:{sale.pk}")


def orders_of(sale: Sale) -> dict[str, tuple[str, int]]:
    rows = sale.orders.values_list("token", "buyer", "units")
    return {token: (buyer, units) for token, buyer, units in rows}


def units_left(sale: Sale) -> int:
    """Opens the stock if Redis does not have it: the sale is new, or Redis has lost its data."""
    stock = stock_of(sale)
    try:
        return stock.remaining()
    except OffSale:
        stock.open(
            total=sale.total,
            starts=sale.starts,
            ends=sale.ends,
            per_user=sale.per_buyer,
            sold=partial(orders_of, sale),  # Or a restart of Redis would sell everything again.
        )
        return stock.remaining()


@transaction.atomic
def start_sale(total: int = 20) -> Sale:
    now = timezone.now()
    sale = Sale.objects.create(total=total, per_buyer=2, starts=now, ends=now + timedelta(days=7))
    Inventory.objects.create(sale=sale, units=total)
    return sale


@transaction.atomic
def sell_at_the_door(sale: Sale) -> None:
    """The mistake that the constraint is there for: sell what is left without telling Redis."""
    if units := Inventory.objects.select_for_update().get(sale=sale).units:
        record_order(sale, "door", f"door:{uuid4()}", units)
