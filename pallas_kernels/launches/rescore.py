from pallas_kernels.output_layer.rescore import flag_kernels, rescore_kernels, warps_for  # noqa: F401
