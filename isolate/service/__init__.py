"""Sandboxes that last: the service that owns them, its routes, and its client."""
