"""The service's own HTTP routes, under /v1/sandboxes. None of them takes a path on the host."""
