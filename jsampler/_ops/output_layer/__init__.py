"""Drawing tokens from hidden states. docs/output_layer.md explains the method, and `steps.py` follows it."""
