"""Gradient construction that is safe in loops and across devices."""
