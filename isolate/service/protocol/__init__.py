"""What the service and its clients both import: the operations, and how values and errors travel."""
