"""The proof that follows the example axis from the loss back through the graph."""
