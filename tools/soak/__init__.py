"""Many sandboxes and many calls, after which the caller holds no more than it did before."""
