"""The suites that `benchmarks/catalogue.py` lists. Each module has its own flags and a `main`."""
