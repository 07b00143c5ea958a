"""Calls whose logits are split over the processes of `torch.distributed`.

`front_end` runs one on a rank's share of the vocabulary, by the JAX side's algorithm. `dtensors` turns a `DTensor`
into such a share, and `agreement` makes ranks that disagree raise together.
"""
