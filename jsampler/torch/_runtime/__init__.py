"""How a call on tensors runs.

`routes` picks one of two routes: a `direct` launch, or `through_jax`, to which `dlpack` lends the tensors. `custom_op`
comes first where a tracer or autograd must see the call. `plain_kernels` launches kernels that take no `Operands`.
"""
