"""What several backends are built with: the launcher, the packed guest agent, and downloads."""
