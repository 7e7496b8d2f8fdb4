"""The host against an agent that has been replaced."""
