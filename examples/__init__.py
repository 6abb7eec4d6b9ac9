"""Whole programs. The benchmarks import some of them."""
