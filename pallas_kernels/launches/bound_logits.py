from pallas_kernels.output_layer.bound_logits import bound_kernels  # noqa: F401
