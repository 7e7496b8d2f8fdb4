"""An operation is a generator of steps. One driver runs it in a thread, and the other under asyncio."""
