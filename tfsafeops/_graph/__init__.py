"""Walking a graph, laying its functions open, and naming its sizes and axes."""
