"""A Redis cache for Django that is fast and never stale."""
