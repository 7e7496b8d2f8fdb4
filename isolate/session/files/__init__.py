"""Files on their way through the wall: transfers, snapshots, and what has changed."""
