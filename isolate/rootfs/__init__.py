"""What the guest sees: its file system, worked out from the policy without any privilege."""
