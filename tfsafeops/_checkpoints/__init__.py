"""Loading weights that other cells or layers saved."""
