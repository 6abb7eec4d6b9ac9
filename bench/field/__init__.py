"""Oxcart beside its rivals, on the same work. Run it with `python -m bench.field`."""
