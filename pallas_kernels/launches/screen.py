from pallas_kernels.output_layer.screen import plan_screen  # noqa: F401
