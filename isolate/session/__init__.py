"""The host's end of one sandbox: its start, its operations and its end."""
