"""The caller's side of the machine: its paths, locks, container engine, helper processes and leftovers."""
