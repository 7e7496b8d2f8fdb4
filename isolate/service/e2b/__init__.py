"""E2B's API, as a second face on the service's core."""
