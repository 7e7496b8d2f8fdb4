"""What each release promised: its public surface, and the files that it wrote."""
