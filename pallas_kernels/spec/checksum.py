from pallas_kernels.output_layer.checksum import RUN, shortened, term  # noqa: F401
