"""What the service holds, for whom, and for how long. Nothing here knows of HTTP but its statuses."""
