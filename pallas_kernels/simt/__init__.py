"""Per-thread programs, and the back ends that run them.

A sampler's threads branch and loop on their own data, which Pallas's array operations cannot say. So a kernel's body
is written for one thread, in `language` and `memory`, and each of its operations goes to a `machine.Machine`:

- `mosaic` emits it inside a Pallas kernel, for JAX.
- `cuda_source` emits it as CUDA C++, which `nvrtc` compiles and `driver` launches, for PyTorch.
- `interpreter` runs it on the CPU, with checks for bounds and races.
"""
