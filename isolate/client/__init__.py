"""The host's side of the stream. Each operation is written once, and serves both the sync and async class."""
