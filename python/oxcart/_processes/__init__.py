"""Starts the processes of actors and env pools. A launcher asks a fork server for each."""
