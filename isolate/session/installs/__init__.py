"""Installing Python packages into a sandbox whose own network may be closed."""
