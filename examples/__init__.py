"""Programs that run as they are, from the root of the repository."""
