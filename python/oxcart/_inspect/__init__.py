"""The commands that look into a running peer."""
