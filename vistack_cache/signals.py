"""Signals for the rare events. A receiver that raises is logged and breaks nothing."""

from django.dispatch import Signal

#: A server stopped answering. Arguments: ``alias``, ``server``, ``error``.
redis_down = Signal()

#: That server answers again. Arguments: ``alias``, ``server``.
redis_up = Signal()

#: A loader failed and a fallback or an older entry stood in. Arguments: ``family``, ``error``.
fallback_used = Signal()

#: A write could not be narrowed to rows, so all of a model's were dropped. The sender is the model.
model_invalidated = Signal()

#: A Bloom filter was replaced. Argument: ``report``.
bloom_rebuilt = Signal()
