"""What a caller holds: a sandbox, its files, a running command and a forwarded port."""
