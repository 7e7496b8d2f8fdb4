"""Saving a sandbox's files, and starting another from them. docs/snapshots.md defines the format."""
