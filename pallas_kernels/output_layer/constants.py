"""The constants of the bound on an int8 product. docs/internals/screen.md proves it."""

MAX_DEPTH = 2**14  # The largest H.
DEPTH_STEP = 128  # H is padded to a multiple of this.
MOST = 127  # The largest magnitude of an int8.
LOW_PLANE = 128  # A state's second int8 counts steps of the first divided by this.
TINY_NORM = 2.0**-40  # No norm counts as less, which covers whatever underflows.
HUGE_NORM = 2.0**40  # A larger one counts as infinite, so no sum that is bounded can overflow.
