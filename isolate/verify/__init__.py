"""`verify()`: harmless probes from inside a sandbox, aimed at canaries that it makes on the host."""
