"""Stacks, copies and recurrent dropout for RNN cells."""
