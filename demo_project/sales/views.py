from uuid import UUID, uuid4

from django.contrib import messages
from django.http import Http404, HttpResponseBadRequest
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST, require_safe

from vistack_cache.exceptions import DuplicateRequest, Rejected, Unavailable

from ..readings import measure
from . import shop

GUARDS = {
    "Rate limit": "Five attempts in ten seconds for each buyer.",
    "Idempotency key": "A form that is sent twice orders once.",
    "Stock": "Open, not sold out, and within the buyer's share.",
    "Database constraint": "The inventory cannot go below zero.",
}
#: The guard that each refusal comes from. The others are the stock's.
_RAISED_BY = {
    shop.TooFast: "Rate limit",
    DuplicateRequest: "Idempotency key",
    shop.RefusedByDatabase: "Database constraint",
}


@require_safe
def current(request):
    return page(request, sale_or_404(request))


@require_POST
def order(request):
    """Answers without a redirect, so that reloading the page sends the same order again."""
    try:
        request_id = UUID(request.POST.get("request_id", ""))
    except ValueError:
        return HttpResponseBadRequest("request_id must be a UUID.", content_type="text/plain")
    sale = sale_or_404(request)
    try:
        placed = shop.place_order(sale, buyer_of(request), request_id)
    except Unavailable:
        outcome = "Redis is away, so no order can be taken just now."
        return page(request, sale, 503, outcome=outcome, sent=request_id)
    except Rejected as refusal:
        guards = verdicts(refused_by=_RAISED_BY.get(type(refusal), "Stock"))
        response = page(request, sale, 409, outcome=refusal, guards=guards, sent=request_id)
        if isinstance(refusal, shop.TooFast):
            response.status_code = 429
            response["Retry-After"] = refusal.retry_after
        return response
    outcome = f"Order {placed.pk} is placed."
    return page(request, sale, 201, outcome=outcome, guards=verdicts(), sent=request_id)


@require_POST
def door(request):
    shop.sell_at_the_door(sale_or_404(request))
    messages.info(request, "The rest went at the door, and Redis was not told. Now order one.")
    return redirect("sales:current")


@require_POST
def restart(request):
    shop.start_sale()
    return redirect("sales:current")


def sale_or_404(request):
    with measure(request, "Sale"):
        sale = shop.current_sale()
    if sale is None:
        raise Http404
    return sale


def buyer_of(request):
    """A real shop would use the logged-in user, who cannot start afresh by dropping a cookie."""
    return request.session.setdefault("buyer", uuid4().hex)


def verdicts(refused_by=None):
    """Each guard's name, purpose and verdict on one order."""
    verdict = "passed"
    for name, purpose in GUARDS.items():
        if name == refused_by:
            yield name, purpose, "refused"
            verdict = "not reached"
        else:
            yield name, purpose, verdict


def page(request, sale, status=200, **context):
    buyer_of(request)  # Before the first order, so that a double click comes from one buyer.
    is_over, left = sale.ends <= timezone.now(), None
    if not is_over:
        with measure(request, "Units left") as reading:
            try:
                left = shop.units_left(sale)
                reading.origins["redis"] += 1
            except Unavailable:
                reading.origins["fallback"] += 1
    context.setdefault("guards", [(name, purpose, "") for name, purpose in GUARDS.items()])
    context |= {"sale": sale, "is_over": is_over, "left": left, "request_id": uuid4()}
    return render(request, "sales/sale.html", {**context, "status": status}, status=status)
