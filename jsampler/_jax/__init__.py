"""The way of a JAX call: from its arguments to operands, and over the devices to a back end."""
