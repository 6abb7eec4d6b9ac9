"""Batching, padding and chunking, with no peer."""
