"""One request to the guest agent, from the byte stream up to its `Result`."""
