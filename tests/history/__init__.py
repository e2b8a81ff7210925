"""A history checker: writers and readers in several processes, while Redis fails under them."""
