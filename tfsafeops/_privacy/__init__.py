"""Differentially private training: an optimizer, a Keras fit, batches and accounting."""
