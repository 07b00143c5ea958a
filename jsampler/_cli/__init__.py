"""The parts of `python -m jsampler`: reading a file of logits, and checking this machine's routes."""
