from pallas_kernels.output_layer.kept_product import logits_kernels, sum_planner  # noqa: F401
