"""The cache itself, which knows keys and versions but no models. Start at ``read.py``."""
