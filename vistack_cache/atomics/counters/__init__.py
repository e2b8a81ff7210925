"""Write-behind counters.

A count moves through three hashes of row to amount. ``add`` writes to *pending*. A flush renames
that to *draining*, which gives it an end, and cuts one named *batch* at a time from there.
"""
