"""Run untrusted code in a sandbox."""
