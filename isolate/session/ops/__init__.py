"""The operations of a sandbox. Each is written once, and serves both the sync and the async class."""
