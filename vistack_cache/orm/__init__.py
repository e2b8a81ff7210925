"""Models: reading their rows through the cache, and watching what is written to them."""
