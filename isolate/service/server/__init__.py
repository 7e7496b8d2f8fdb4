"""The service over HTTP: on a port with tokens, or on its owner's Unix socket."""
