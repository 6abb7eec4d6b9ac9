"""Peers, their functions and their topics."""
