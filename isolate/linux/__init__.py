"""Thin typed wrappers around what the Linux kernel offers for confinement."""
