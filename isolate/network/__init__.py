"""The only ways through the wall for a socket: the egress proxy, and forwards. Both use the agent's stream.

This package is imported only by a sandbox that needs it, and runs on the reactor.
"""
