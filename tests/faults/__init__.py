"""Faults, at seeded points. CI runs a few rounds on two backends, and `nox -s faults` the whole matrix.

Each test runs a scene from `scenes` as a program of its own, which can be killed, and whose leavings can be
told from everybody else's.
"""
