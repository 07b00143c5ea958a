"""The benchmarks. `python -m benchmarks --list`, from the repository's root, describes them."""
