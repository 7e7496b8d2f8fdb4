"""Ordinary software, run inside. `nox -s compat` runs all of it; CI runs none."""
