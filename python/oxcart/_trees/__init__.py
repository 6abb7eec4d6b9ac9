"""What the core asks of Python to flatten and rebuild a tree."""
