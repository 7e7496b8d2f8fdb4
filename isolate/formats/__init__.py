"""Readers of Dockerfiles and Compose files. They judge nothing and run nothing."""
