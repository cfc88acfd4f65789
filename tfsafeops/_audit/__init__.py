"""Finding the hazards in a graph without running it."""
