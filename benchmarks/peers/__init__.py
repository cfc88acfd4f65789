"""PyTorch, Opacus and JAX, which run in a Python environment and a process of their own."""
