"""Readers of Dockerfiles, Compose files and ignore files. They judge nothing and run nothing."""
