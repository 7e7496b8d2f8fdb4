"""Showing and checking walls: those of our own sandboxes, and those of other set-ups."""
