"""Oxcart's benchmark. Run it with `make bench`, while nothing else runs."""
