"""Starts the processes of actors and env pools."""
