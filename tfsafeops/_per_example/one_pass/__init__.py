"""The one-pass method: forms of every example's gradients from one ordinary backward pass."""
