"""Source that is sent to a guest, and never imported on the host. It needs only Python 3.8."""
