"""What the sandbox has done to its files: as lists of paths, and as a patch."""
