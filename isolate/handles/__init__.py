"""What a caller holds: a sandbox, its files, its changes, a running command, an interpreter and a forward."""
