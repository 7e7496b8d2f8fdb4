"""`isolate doctor`: which backends work on this host."""
