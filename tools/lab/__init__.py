"""The kernel lab: an emulated machine that has what the host's kernel may lack. Its entry is `run`."""
