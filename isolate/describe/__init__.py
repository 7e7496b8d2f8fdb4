"""Reading a wall back from the running system: at every start, and in full for `describe()`."""
