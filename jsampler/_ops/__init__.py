"""The logic of each operation, written once for JAX and PyTorch."""
