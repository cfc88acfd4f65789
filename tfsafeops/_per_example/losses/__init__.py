"""Taking a scalar loss apart into one loss for each example."""
