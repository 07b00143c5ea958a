"""The kernels that start from hidden states and an output layer's weights, and what XLA shares with them."""
